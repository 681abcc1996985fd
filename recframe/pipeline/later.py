"""Splits that test a saved model on the events after its training."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recframe.artifacts.saved_model import SavedModel
from recframe.config.resolved import ResolvedConfig
from recframe.data.config import SplitConfig
from recframe.data.dataset import Dataset
from recframe.data.histories import Histories
from recframe.data.ids import find_id_index
from recframe.data.splits import Holdout, Part, SplitDataset, Stage
from recframe.data.users import attach_user_features
from recframe.errors import UserError
from recframe.pipeline.loading import includes_new_items


def split_at_time(
    resolved: ResolvedConfig, dataset: Dataset, start: int, config: SplitConfig
) -> SplitDataset | None:
    """Hold out the events from `start` on for testing. Return None if no user can be tested."""
    times = dataset.histories.times
    assert times is not None
    earlier_times = times[times < start]
    if len(earlier_times) in (0, len(times)):
        return None
    # The baselines choose their settings on about as many events as they are tested on.
    index = max(2 * len(earlier_times) - len(times), len(earlier_times) * 3 // 4)
    valid_from = max(int(np.partition(earlier_times, index)[index]), int(earlier_times.min()) + 1)
    periods = {Part.VALID: (valid_from, start), Part.TEST: (start, int(times.max()) + 1)}

    def assign_parts(shuffled: Dataset) -> NDArray[np.int8]:
        event_times: Any = shuffled.histories.times
        conditions = [event_times >= start, event_times >= valid_from]
        return np.select(conditions, [Part.TEST, Part.VALID]).astype(np.int8)

    return build_test_split(resolved, dataset, config, assign_parts, periods)


def build_test_split(
    resolved: ResolvedConfig,
    dataset: Dataset,
    config: SplitConfig,
    assign_parts: Callable[[Dataset], NDArray[np.int8]],
    periods: dict[Part, tuple[int, int]],
) -> SplitDataset | None:
    """Return the split dataset, or None if it has no training events or no test users."""
    periods, new_items = periods if dataset.dated else {}, includes_new_items(resolved)
    try:
        data = SplitDataset(dataset, config, assign_parts, periods, new_items=new_items)
        return data if len(data.final.holdout) else None
    except UserError:
        return None


def find_saved_rows(stage: Stage, saved: SavedModel) -> dict[str, NDArray[np.int64]]:
    """Return the row of each item and user of `stage` in the saved arrays, or -1."""
    users = np.full(len(stage.user_ids), -1)
    if saved.user_ids:
        saved_rows = {user: row for row, user in enumerate(saved.user_ids)}
        rows = (find_id_index(saved_rows, user) for user in stage.user_ids)
        users = np.array([-1 if row is None else row for row in rows])
    return {"items": saved.catalogue.find_rows(stage.catalogue.ids), "users": users}


def reindex_stage(stage: Stage, saved: SavedModel) -> Stage:
    """Return `stage` with the saved model's indices. A target that it does not know is a miss."""
    rows = {
        axis: np.append(indices, -1).astype(np.int32)
        for axis, indices in find_saved_rows(stage, saved).items()
    }

    def reindex_histories(histories: Histories) -> Histories:
        return replace(
            saved.apply_event_format(histories),
            items=rows["items"][histories.items],
            users=rows["users"][histories.users] if saved.user_ids else histories.users,
            n_items=len(saved.catalogue),
            as_of=histories.as_of if saved.events.aged_from_end else None,
        )

    def reindex_holdout(holdout: Holdout) -> Holdout:
        inputs, users = reindex_histories(holdout.histories), holdout.user_indices
        inputs = inputs.filter_events(inputs.items >= 0)
        inputs = attach_user_features(inputs, saved.user_schema, stage.user_columns, users)
        return Holdout(inputs, reindex_histories(holdout.targets), users)

    train = reindex_histories(stage.train)
    return replace(
        stage,
        train=train.filter_events(train.items >= 0),
        catalogue=saved.catalogue,
        holdout=reindex_holdout(stage.holdout),
        new_users=reindex_holdout(stage.new_users),
    )
