"""Split a data set into the events that each fit may see and its held-out targets."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from recframe.data import parallel
from recframe.data.catalogue import Catalogue, select_by_mask
from recframe.data.config import SplitConfig
from recframe.data.dataset import Dataset
from recframe.data.histories import Chunk, Histories, compute_index_map
from recframe.data.item_attributes import EventItemAttributes, apply_item_attributes
from recframe.data.kinds import describe_kinds
from recframe.data.mapped import allocate_array
from recframe.data.ordering import argsort_stable, compute_offsets, find_repeats, sort_by_user
from recframe.data.returns import Returns
from recframe.data.user_features import UserColumn, UserSchema
from recframe.data.users import attach_user_features, fit_user_schema
from recframe.errors import UserError

_MAX_SCORE_COUNT = 10**10  # users × items: one or two minutes of ranking on a small machine
_MIN_SAMPLE_SIZE = 10_000


class Part(IntEnum):
    """The role that a splitter gives an event. In a held-out part, only target types are scored."""

    TRAIN = 0
    VALID = 1
    TEST = 2
    UNUSED = 3
    VALID_HISTORY = 4  # input history in validation, not a target; first fitted in the refit
    TEST_HISTORY = 5  # input history in the test, not a target; never fitted


Periods = dict[Part, tuple[int, int]]  # the start and end time of each held-out period

# A part's step is its index here. A stage fits the parts up to one step, and shows the model the
# parts before the step that it is evaluated on.
_ORDER = (Part.TRAIN, Part.VALID_HISTORY, Part.VALID, Part.TEST_HISTORY, Part.TEST, Part.UNUSED)
_STEP_OF = np.array([_ORDER.index(part) for part in Part], np.int8)


@dataclass(frozen=True)
class Holdout:
    """The users to evaluate, one per row.

    Attributes:
        histories: The model's input, without the items that it was not fitted on.
        targets: The distinct held-out items; -1 for an item without training events. Its
            `user_features` also have the columns of `data.user_segments`.
        user_indices: [users] Indices in the data set's `user_ids`.
    """

    histories: Histories
    targets: Histories
    user_indices: NDArray[np.int32]

    def __len__(self) -> int:
        return len(self.user_indices)

    def restrict_items(self, mask: NDArray[np.bool_]) -> Self:
        """Return the hold-out for a model that knows only the items where `mask` is True."""
        indices = np.append(compute_index_map(mask), np.int32(-1))
        targets = replace(self.targets, items=parallel.take(indices, self.targets.items))
        return type(self)(self.histories.restrict_items(mask), targets, self.user_indices)

    def sample(self, size: int, seed: int) -> Self:
        """Return at most `size` users, drawn with `seed`, in their present order."""
        if size >= len(self):
            return self
        rows = np.random.default_rng(seed).choice(len(self), size, replace=False)
        return self.take(np.sort(rows))

    def take(self, rows: NDArray[np.int64]) -> Self:
        """Return the users at `rows`, in that order."""
        return type(self)(
            self.histories.take(rows), self.targets.take(rows), self.user_indices[rows]
        )


@dataclass(frozen=True)
class Stage:
    """The data of one fit.

    Only items and users with training events have indices, so held-out events cannot affect even
    the size of a model's tables. For a model that scores new items, so do those of the item file.
    """

    name: str
    train: Histories
    catalogue: Catalogue
    user_ids: list[str]
    holdout: Holdout
    new_users: Holdout  # those with targets and no earlier event, under a time or given split
    is_listed: NDArray[np.bool_] | None = None  # [items] True if kept without training events
    item_attributes: dict[str, EventItemAttributes] = field(default_factory=dict)  # of `train`
    filtered_count: int = 0  # the events that the minimum counts removed from this fit alone
    # [data set users] The values that are known when the hold-outs are ranked.
    user_columns: Mapping[str, UserColumn] = field(default_factory=dict)

    @cached_property
    def fitted_histories(self) -> Histories:
        """`train` as a model receives it: with users limited, and tied events shuffled."""
        return self.train.limit_users().shuffle_ties()


class _Training(NamedTuple):
    """The part of a stage that does not depend on its hold-out."""

    histories: Histories  # with the stage's indices
    catalogue: Catalogue
    is_listed: NDArray[np.bool_] | None
    attributes: dict[str, EventItemAttributes]
    filtered_count: int
    item_indices: NDArray[np.int32]  # [data set items] each one's index in the stage, or -1
    user_indices: NDArray[np.int32]  # [data set users] likewise
    segment_schema: UserSchema | None  # of all user columns, whether features or not


class SplitDataset:
    """A data set with the `Part` of each event, from which both stages are built."""

    def __init__(
        self,
        dataset: Dataset,
        config: SplitConfig,
        split: Callable[[Dataset], NDArray[np.int8]],
        periods: Periods | None = None,
        inner: bool = False,  # True for a stage's training events, which are already shuffled
        new_items: bool = False,  # whether stages hold the item file's items without events
    ) -> None:
        self._candidate_catalog = dataset.candidate_catalog if new_items or inner else None
        self.dataset, self.config, self.periods = dataset, config, periods or {}
        self._feature_names = dataset.user_data.feature_names
        self._has_new_users = not inner and (bool(periods) or dataset.given is not None)
        histories, self._order = dataset.histories, None
        if not histories.ordered and not inner:
            # Baskets are often sorted by aisle or code, so the last line is a biased target.
            self._order = _shuffle_histories(histories, dataset.given, config.seed)
            histories = replace(histories.gather(self._order), moments=histories.moments)
            if dataset.given is not None:
                dataset = replace(dataset, given=parallel.take(dataset.given, self._order))
        self.histories = histories
        self.parts = np.asarray(split(replace(dataset, histories=histories)), np.int8)
        self._steps = parallel.take(_STEP_OF, self.parts)
        self._returns = self._locate_returns()
        self._trainings: dict[Part, _Training] = {}  # without a refit, both stages have one
        self._users_by_part: dict[Part, tuple[NDArray[np.bool_], NDArray[np.bool_]]] = {}
        if not self._select_events(_STEP_OF[Part.TRAIN]).any():
            raise UserError("The split leaves no events to train on. Hold out less.")
        has_kinds = histories.kinds is not None
        if has_kinds and not inner and not self.find_evaluable_users(Part.TEST)[0].any():
            all_targets = replace(histories, target_kinds=tuple(range(len(histories.kind_names))))
            is_tested = np.asarray(split(replace(dataset, histories=all_targets))) == Part.TEST
            if all_targets.target_kinds != histories.target_kinds and is_tested.any():
                raise UserError(
                    f"The target leaves nobody to test. The events are {describe_kinds(histories)}."
                    "\nName more types in data.target, or hold out less, as with split.valid=0 or "
                    "split.test=0."
                )

    @cached_property
    def selection(self) -> Stage:
        """The stage that fits the training events and is evaluated on the validation events."""
        return self._build_stage("select", Part.TRAIN, Part.VALID)

    @cached_property
    def final(self) -> Stage:
        """The stage whose model is saved and evaluated on the test events."""
        return self._build_stage(
            "refit", Part.VALID if self.config.refit else Part.TRAIN, Part.TEST
        )

    @property
    def refits(self) -> bool:
        """Whether the final stage has other events than the selection, and so needs its own fit."""
        steps = _STEP_OF[[Part.TRAIN, Part.VALID if self.config.refit else Part.TRAIN]]
        if self._returns and np.diff([np.sum(self._returns[1] <= step) for step in steps]).any():
            return True
        return len(self.final.train.items) > len(self.selection.train.items)

    @property
    def filtered_count(self) -> int:
        """The number of events that the minimum counts keep from the final fit."""
        return self.final.filtered_count if self.dataset.minimums else self.dataset.filtered_count

    @property
    def unfitted_event_count(self) -> int:
        """The number of events that are held out of the final fit."""
        last_step = _STEP_OF[Part.VALID if self.config.refit else Part.TRAIN]
        return len(self.parts) - int(np.count_nonzero(self._find_known_events(last_step)))

    def build_training_dataset(self) -> Dataset:
        """Return the selection's events before netting and minimum counts, to be split again."""
        is_training = self._find_known_events(_STEP_OF[Part.TRAIN])
        histories = self._add_dropped_weights(_STEP_OF[Part.TRAIN], Part.VALID).filter_events(
            is_training
        )
        has_users, returns = histories.lengths > 0, self._select_returns(_STEP_OF[Part.TRAIN])
        users = np.arange(np.count_nonzero(has_users), dtype=np.int32)
        user_data = self.dataset.user_data.take(has_users, self._find_dataset_events(is_training))
        return replace(
            self.dataset,
            user_data=replace(user_data, feature_names=self._feature_names),
            histories=replace(histories.filter_rows(has_users), users=users, n_users=len(users)),
            user_ids=select_by_mask(self.dataset.user_ids, has_users),
            candidate_catalog=self._candidate_catalog,
            item_attributes=self._select_attributes(is_training),
            returns=returns and returns.keep_events(is_training)._replace(given=None),
            dropped=None,
            given=None,
            stray_time=None,
        )

    def exclude_side_information(self) -> Self:
        """Return the same split without new items and user features, as the baselines get it."""
        if self._candidate_catalog is None and not self._feature_names:
            return self
        other = copy(self)
        other._candidate_catalog, other._feature_names, other._trainings = None, [], {}
        for stage in ("selection", "final"):
            vars(other).pop(stage, None)
        return other

    def find_evaluable_users(self, part: Part) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return masks of the users with targets in `part`: with earlier events, and without."""
        if self._returns or self.dataset.minimums:
            if part not in self._users_by_part:
                self._users_by_part[part] = self._find_users_after_netting(part)
            return self._users_by_part[part]
        (events, targets), bit = self._step_masks, np.uint8(1 << _STEP_OF[part])
        has_targets, has_earlier = targets & bit > 0, events % bit > 0
        return has_targets & has_earlier, has_targets & ~has_earlier

    def _find_users_after_netting(self, part: Part) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """As `find_evaluable_users`, with returns netted and deferred minimums applied."""
        histories, minimums = self.histories, self.dataset.minimums
        has_targets = histories.count_selected(self._select_targets(part)) > 0
        counts = histories.count_selected(self._select_events(_STEP_OF[part] - 1))
        has_enough = counts >= max(minimums.user_events if minimums else 0, 1)
        return has_targets & has_enough, has_targets & (counts == 0)

    def _locate_returns(self) -> tuple[Returns, NDArray[np.int8]] | None:
        """Return the entries for `self.histories`, and the step at which each becomes known.

        That is the step of the user's last event before it, if both are in one period and one
        file, and otherwise that of the return's own period or file.
        """
        returns, times, given = self.dataset.returns, self.histories.times, self.dataset.given
        if returns is None or not len(returns.events):
            return None
        return_parts = previous_parts = np.zeros(len(returns.events), np.int8)
        if self.periods and returns.times is not None and times is not None:
            # A return after the last event belongs to the last period that has events.
            return_parts = find_periods(np.minimum(returns.times, times.max()), self.periods)
            previous_parts = find_periods(times[returns.previous], self.periods)
        elif returns.given is not None and given is not None:
            return_parts, previous_parts = returns.given, given[returns.previous]
        steps = _STEP_OF[return_parts]
        if self.histories.ordered:
            steps = np.where(return_parts == previous_parts, self._steps[returns.previous], steps)
        if self._order is not None:
            positions = _invert_permutation(self._order)
            events = positions[returns.events]
            returns = returns._replace(events=events, previous=events)
        return returns, steps

    def _select_returns(self, last_step: np.int8) -> Returns | None:
        return self._returns and self._returns[0].select_entries(self._returns[1] <= last_step)

    def _select_attributes(self, mask: NDArray[np.bool_]) -> dict[str, EventItemAttributes]:
        """Return the item attributes of `self.histories.filter_events(mask)`."""
        attributes = self.dataset.item_attributes
        rows = self._find_dataset_events(mask) if attributes else mask
        return {role: column.take(rows) for role, column in attributes.items()}

    def _find_dataset_events(self, mask: NDArray[np.bool_]) -> NDArray[Any]:
        """Convert a mask of `self.histories` to a mask or positions of the unshuffled events."""
        return mask if self._order is None else parallel.compress(self._order, mask)

    def _compute_user_columns(
        self, last_step: np.int8, new_users: Part | None = None
    ) -> dict[str, UserColumn]:
        """Return [users] each user column, from the events up to `last_step`.

        A user without earlier events has the values of their first event in the part `new_users`,
        as a request would carry them.
        """
        user_data, histories = self.dataset.user_data, self.histories
        if not user_data.by_event:
            return user_data.by_user
        is_known = self._find_known_events(last_step)
        if new_users is not None:
            is_first = histories.expand_to_events(self.find_evaluable_users(new_users)[1])
            is_first &= parallel.map_values(lambda parts: parts == np.int8(new_users), self.parts)
            positions = np.flatnonzero(is_first)
            users = histories.offsets.searchsorted(positions, "right")
            is_known[positions[np.diff(users, prepend=0) > 0]] = True
        if self._order is not None:
            is_known = parallel.take(is_known, _invert_permutation(self._order))
        return user_data.compute_user_columns(histories, is_known)

    def _find_known_events(self, last_step: np.int8) -> NDArray[np.bool_]:
        return parallel.map_values(lambda steps: steps <= last_step, self._steps)

    def _select_events(self, last_step: np.int8) -> NDArray[np.bool_]:
        """Return [events] those up to `last_step` that no return up to it has cancelled."""
        is_known, returns = self._find_known_events(last_step), self._select_returns(last_step)
        return returns.remove_cancelled(is_known) if returns else is_known

    def _select_targets(self, part: Part) -> NDArray[np.bool_]:
        is_selected = self._select_events(_STEP_OF[part])
        is_selected &= parallel.map_values(lambda parts: parts == np.int8(part), self.parts)
        is_selected &= self.histories.is_target
        return is_selected

    def _compute_weights(self, last_step: np.int8, until: Part) -> Histories:
        """Return all histories, with their weights as of `last_step`."""
        histories = self._add_dropped_weights(last_step, until)
        returns = self._select_returns(last_step)
        return returns.reduce_weights(histories) if returns else histories

    @cached_property
    def _step_masks(self) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        """[users] Bit masks of the steps in which each user has events, and target events."""
        bits = parallel.map_values(lambda steps: 1 << steps.view(np.uint8), self._steps)
        starts = self.histories.offsets[:-1]
        events = np.bitwise_or.reduceat(bits, starts)
        if self.histories.kinds is None:
            return events, events
        bits *= self.histories.is_target
        return events, np.bitwise_or.reduceat(bits, starts)

    @cached_property
    def sample_size(self) -> int | None:
        """The number of users to evaluate, or None for all eligible users."""
        if len(self.histories) <= (max_count := self._max_user_count):
            return None
        eligible_count = max(
            self.find_evaluable_users(part)[0].sum() for part in (Part.VALID, Part.TEST)
        )
        return max_count if eligible_count > max_count else None

    @property
    def _max_user_count(self) -> int:
        default = max(_MIN_SAMPLE_SIZE, _MAX_SCORE_COUNT // self.histories.n_items)
        return len(self.histories) if self.config.users == "all" else self.config.users or default

    def _sample_users(self, is_eligible: NDArray[np.bool_]) -> NDArray[np.bool_]:
        if np.count_nonzero(is_eligible) <= (max_count := self._max_user_count):
            return is_eligible
        is_sampled = np.zeros_like(is_eligible)
        is_sampled[self._user_order[is_eligible[self._user_order]][:max_count]] = True
        return is_sampled

    @cached_property
    def _user_order(self) -> NDArray[np.int32]:
        users = parallel.create_range(len(self.histories), np.int32)
        np.random.default_rng(self.config.seed).shuffle(users)
        return users

    def _build_training(self, fitted: Part) -> _Training:
        fitted_step = _STEP_OF[fitted]
        is_fitted = self._select_events(fitted_step)
        train = self._compute_weights(fitted_step, Part(fitted + 1)).filter_events(is_fitted)
        unfiltered_count, attributes = len(train.items), self._select_attributes(is_fitted)
        if minimums := self.dataset.minimums:
            is_frequent = minimums.select_events(train, "the training period")
            train = train.filter_events(is_frequent)
            attributes = {role: column.take(is_frequent) for role, column in attributes.items()}
        if not len(train.items):
            raise UserError("All training events are returned. Set data.returns=drop to keep them.")
        catalogue, item_indices, is_listed = self._select_items(
            train.find_occurring_items(), fitted_step
        )
        has_users = train.lengths > 0
        user_indices = compute_index_map(has_users)
        train = replace(
            _renumber(train.filter_rows(has_users), item_indices, user_indices),
            n_items=len(catalogue),
            n_users=int(np.count_nonzero(has_users)),
        )
        catalogue = apply_item_attributes(catalogue, train.items, attributes)
        columns = self._compute_user_columns(fitted_step)
        schema = fit_user_schema(columns, has_users)
        feature_schema = schema and schema.select_columns(self._feature_names)
        return _Training(
            attach_user_features(train, feature_schema, columns, np.flatnonzero(has_users)),
            catalogue,
            is_listed,
            attributes,
            unfiltered_count - len(train.items),
            item_indices,
            user_indices,
            schema,
        )

    def _build_stage(self, name: str, fitted: Part, held_out: Part) -> Stage:
        if fitted not in self._trainings:
            self._trainings[fitted] = self._build_training(fitted)
        training = self._trainings[fitted]
        columns = self._compute_user_columns(_STEP_OF[held_out] - 1, held_out)
        is_returning, is_new = self.find_evaluable_users(held_out)
        holdout = self._build_holdout(training, held_out, is_returning, columns)
        new_users = holdout.take(np.zeros(0, np.int64))
        if self._has_new_users and is_new.any():
            new_users = self._build_holdout(training, held_out, is_new, columns)
        return Stage(
            name=name,
            train=training.histories,
            catalogue=training.catalogue,
            user_ids=select_by_mask(self.dataset.user_ids, training.user_indices >= 0),
            holdout=holdout,
            new_users=new_users,
            is_listed=training.is_listed,
            item_attributes=training.attributes,
            filtered_count=training.filtered_count,
            user_columns=columns,
        )

    def _build_holdout(
        self,
        training: _Training,
        held_out: Part,
        is_eligible: NDArray[np.bool_],
        user_columns: Mapping[str, UserColumn],
    ) -> Holdout:
        shown_step, train = _STEP_OF[held_out] - 1, training.histories
        is_evaluated = self._sample_users(is_eligible)
        is_evaluated_event = self.histories.expand_to_events(is_evaluated)
        evaluated = self._compute_weights(shown_step, held_out)
        evaluated = evaluated.filter_events(is_evaluated_event).filter_rows(is_evaluated)
        evaluated = replace(evaluated, n_items=train.n_items, n_users=train.n_users)
        is_shown = parallel.compress(self._select_events(shown_step), is_evaluated_event)
        is_shown &= parallel.take(training.item_indices >= 0, evaluated.items)
        as_of = self.periods[held_out][0] if self.periods else None
        shown = replace(evaluated.filter_events(is_shown), as_of=as_of)
        is_target = parallel.compress(self._select_targets(held_out), is_evaluated_event)
        targets = evaluated.filter_events(is_target)
        is_first = targets.compute_per_event(
            lambda chunk: ~find_repeats(chunk.histories.rows, chunk.histories.items)
        )
        users = np.flatnonzero(is_evaluated).astype(np.int32)
        shown, targets = (
            _renumber(histories, training.item_indices, training.user_indices)
            for histories in (shown, targets.filter_events(is_first))
        )
        return Holdout(
            attach_user_features(shown, train.user_schema, user_columns, users),
            attach_user_features(targets, training.segment_schema, user_columns, users),
            users,
        )

    def _select_items(
        self, is_trained: NDArray[np.bool_], fitted_step: np.int8
    ) -> tuple[Catalogue, NDArray[np.int32], NDArray[np.bool_] | None]:
        """Return a stage's catalogue, each data set item's index in it, and `Stage.is_listed`."""
        if self._candidate_catalog is None:
            return self.dataset.catalogue.filter(is_trained), compute_index_map(is_trained), None
        catalogue, positions, is_listed = self._candidate_catalog
        if self._returns or self.dataset.minimums:  # an item that these removed is not new
            items = parallel.compress(self.histories.items, self._find_known_events(fitted_step))
            is_removed = (parallel.count_values(items, len(is_trained)) > 0) & ~is_trained
            is_listed = is_listed.copy()
            is_listed[positions[is_removed]] = False
        mask = is_listed.copy()
        mask[positions[is_trained]] = True
        return catalogue.filter(mask), compute_index_map(mask)[positions], is_listed[mask]

    def _add_dropped_weights(self, last_step: np.int8, until: Part) -> Histories:
        """Return all histories, plus the weights of repeats that precede any hidden event."""
        if (all_dropped := self.dataset.dropped) is None:
            return self.histories

        def add_weights(chunk: Chunk) -> NDArray[np.float32]:
            histories, dropped = chunk.histories, all_dropped.slice_events(chunk.events)
            is_visible = self._steps[chunk.events] <= last_step
            is_counted = is_visible[dropped.previous] | (not histories.ordered)
            if dropped.times is not None and histories.times is not None:
                if until in self.periods:
                    is_counted &= dropped.times < self.periods[until][0]
                if histories.ordered:
                    hidden_times = np.where(is_visible, np.iinfo(np.int64).max, histories.times)
                    first_hidden = np.minimum.reduceat(hidden_times, histories.offsets[:-1])
                    is_counted &= dropped.times < first_hidden[histories.rows[dropped.firsts]]
            added = np.bincount(dropped.firsts, dropped.weights * is_counted, len(is_visible))
            if self._order is not None:
                added = added[self._order[chunk.events] - chunk.events.start]
            return np.asarray(histories.weights + added, np.float32)

        return replace(self.histories, weights=self.histories.compute_per_event(add_weights))


def find_periods(times: NDArray[np.int64], periods: Periods) -> NDArray[np.int8]:
    """Return the `Part` of the period that contains each of `times`."""

    def find_parts(times: NDArray[np.int64]) -> NDArray[np.int8]:
        parts = np.full(len(times), Part.TRAIN, np.int8)
        for part, (start, end) in sorted(periods.items()):
            parts[times >= start] = part
            if part == Part.TEST:
                parts[times >= end] = Part.UNUSED
        return parts

    return parallel.map_values(find_parts, times)


def _renumber(
    histories: Histories, item_indices: NDArray[np.int32], user_indices: NDArray[np.int32]
) -> Histories:
    keeps_items = np.array_equal(item_indices, np.arange(len(item_indices)))
    items = histories.items if keeps_items else parallel.take(item_indices, histories.items)
    return replace(histories, items=items, users=parallel.take(user_indices, histories.users))


def _shuffle_histories(
    histories: Histories, given: NDArray[np.int8] | None, seed: int
) -> NDArray[np.int64]:
    """Return a permutation within each history. No given file affects an earlier one's order."""
    generator, order = np.random.default_rng(seed), parallel.create_range(len(histories.items))
    counts = np.array([len(order)])
    if given is not None:
        counts = parallel.count_values(given, len(Part))
        order = sort_by_user(given, compute_offsets(counts), {"order": order}, ())["order"]
    for positions in np.split(order, counts.cumsum()[:-1]):
        generator.shuffle(positions)
    ranks = _invert_permutation(order)
    return histories.compute_per_event(
        lambda chunk: argsort_stable(ranks[chunk.events], chunk.histories.rows) + chunk.events.start
    )


def _invert_permutation(order: NDArray[np.int64]) -> NDArray[np.int64]:
    inverse = allocate_array(len(order), np.int64)
    inverse[order] = parallel.create_range(len(order))
    return inverse
