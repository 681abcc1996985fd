"""A finished run: its lists, vectors and metrics."""

import os
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, Unpack

import numpy as np
import torch
from numpy.typing import NDArray

from recframe.api.events import Events, StoredHistories, is_path, read_stored_histories
from recframe.api.item_tables import ItemTableLoader
from recframe.api.run_display import format_run_html
from recframe.api.user_selection import select_users
from recframe.artifacts.guard import list_run_input_paths
from recframe.artifacts.run_directory import RunDirectory
from recframe.artifacts.saved_model import SavedModel
from recframe.artifacts.user_metrics import load_user_metrics
from recframe.data.histories import Histories
from recframe.data.ids import format_id
from recframe.errors import UserError
from recframe.inference.audience import Audience, rank_audience
from recframe.inference.export import VectorTable
from recframe.inference.filters import ItemTable
from recframe.inference.frames import UserMetrics
from recframe.inference.lists import RankedLists
from recframe.inference.options import (
    DEFAULT_AUDIENCE_SIZE,
    DEFAULT_K,
    ListKeywords,
    TableSource,
    validate_options,
)
from recframe.inference.query import Event, Key, format_keys
from recframe.inference.recommender import Recommender
from recframe.inference.resolution import ResolvedOptions
from recframe.inference.scoring import build_query_table, build_scoring_table
from recframe.inference.similar import find_query_items, find_similar
from recframe.inference.suggestions import SuggestionBatch, Suggestions
from recframe.ingest.config import IN_MEMORY, is_url
from recframe.ingest.locations import use_entity_frames
from recframe.runtime.terminal import format_count, log_notice
lazy from recframe.api.sharding import describe_model, rank_on_cluster
lazy from recframe.config.recorded import resolve_evaluation_config
lazy from recframe.config.schema import EvaluateConfig
lazy from recframe.pipeline.loading import load_unchanged
lazy from recframe.training.devices import select_scoring_device


def load(folder: str | os.PathLike[str], device: str = "cpu") -> Run:
    """Load a saved run.

    Args:
        folder: A run's directory, or its `model/` directory wherever that has been moved.
        device: The torch device to score on, such as "cuda". With "auto", the lists for many users
            or items are ranked on a GPU if that repays starting it, and all others on the CPU.

    Returns:
        The run, with its model in memory.

    Raises:
        UserError: There is no finished, undamaged model in `folder`, or `device` is unusable.
    """
    return Run(folder, device)


class Run:
    """A trained model with its metrics. `load`, `train` and `update` return one.

    Items are given by id or by name. Every method that returns lists takes the keywords of
    `ListKeywords`, such as `filters`, `cart`, `boost`, `pin`, `max_per` and `explain`.

    Attributes:
        folder: The run's directory, with links resolved.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        device: str = "cpu",
        *,
        frame: Any = None,
        item_frame: Any = None,
        user_frame: Any = None,
        mapped: bool = False,
    ) -> None:
        """`frame`, `item_frame` and `user_frame` are the training data, if it was in memory.

        If `mapped`, the weights are memory-mapped; see `SavedModel.load`.
        """
        self._unresolved_path = Path(folder).expanduser()
        self.folder = self._unresolved_path.resolve()  # a link such as outputs/latest may move
        self.frame, self.item_frame, self.user_frame = frame, item_frame, user_frame
        self._directory = RunDirectory(self.folder)
        self._directory.check_files()
        in_run = not (self.folder / "model.json").exists()
        self._model_path = model_path = self._directory.model if in_run else self.folder
        if self._directory.record.exists() and not model_path.exists():
            raise UserError(f"{folder} did not finish, so it has no model yet.")
        self._load_model = partial(SavedModel.load, model_path, mapped=mapped, in_run=in_run)
        self._selects_device = device == "auto"
        saved = self._load_model(_resolve_device("cpu" if self._selects_device else device))
        self.recommender = Recommender(saved, log_notice)
        self._item_tables = ItemTableLoader(self.recommender)

    def __repr__(self) -> str:
        return f"<recframe.Run of {self._describe()}>"

    def _repr_html_(self) -> str:
        metrics = self.metrics if self._directory.finished else {}
        return format_run_html(f"recframe.Run of {self._describe()}", metrics)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The content of metrics.json."""
        return self._directory.read_metrics()

    @property
    def items(self) -> list[str]:
        """The id of every item that the model knows, in the order of `vectors`."""
        return self.recommender.catalogue.ids

    @property
    def vectors(self) -> NDArray[np.float32]:
        """[items, dim] Read-only unit vectors. An item without a vector has a row of zeros."""
        vectors = self.recommender.neighbours.vectors.cpu().numpy()
        vectors.flags.writeable = False
        return vectors

    def recommend(
        self,
        history: Iterable[Event] = (),
        k: int = DEFAULT_K,
        *,
        user: Key | None = None,
        **options: Unpack[ListKeywords],
    ) -> Suggestions:
        """Recommend items for one history.

        Args:
            history: Events, oldest first. An event is an item, or a dict with `item` and any of
                `event`, `time`, `weight` and `quantity`. Unknown items are skipped with a notice.
            k: The list length.
            user: The user's id. Only a model with per-user weights reads it.
            **options: The keys of `ListKeywords`.

        Returns:
            A list of up to `k` suggestions, best first.

        Raises:
            UserError: An event or an option is invalid.
        """
        return self._recommend([history], [user], k, options)[0]

    def recommend_batch(
        self,
        histories: Iterable[Iterable[Event]],
        k: int = DEFAULT_K,
        *,
        users: Sequence[Key | None] | None = None,
        **options: Unpack[ListKeywords],
    ) -> SuggestionBatch:
        """Recommend items for several histories at once.

        Args:
            histories: Histories, each as for `recommend`.
            k: The length of each list.
            users: A user id, or None, for each history.
            **options: The keys of `ListKeywords`. They apply to every list.

        Returns:
            A list of suggestions for each history.

        Raises:
            UserError: An event or an option is invalid, or `users` has another length.
        """
        lists = self._recommend(histories, users, k, options)
        columns: dict[str, Sequence[Any]] = {"history": range(len(lists))}
        if users is not None:
            columns["user"] = [None if user is None else format_id(user) for user in users]
        return SuggestionBatch(lists, columns)

    def similar(
        self,
        item: Key | Iterable[Key],
        k: int = DEFAULT_K,
        *,
        together: bool = False,
        user: Key | None = None,
        history: Iterable[Event] | None = None,
        data: Events = None,
        **options: Unpack[ListKeywords],
    ) -> Suggestions:
        """Find the items that are most like some items, or are bought together with them.

        Args:
            item: An id or a name; or several, of which unknown ones are skipped with a notice.
            k: The list length.
            together: Rank by the model's score for a history of `item`, instead of by cosine.
            user: A user whose scores reorder the list. If the run hides seen items, the user's are
                hidden. Unless `history` is given, the user's events are read from `data`.
            history: That user's events, as for `recommend`.
            data: As for `user_lists`.
            **options: The keys of `ListKeywords`.

        Returns:
            A list of up to `k` suggestions, best first.

        Raises:
            UserError: Each item is unknown or has no vector; a name is ambiguous; the data lacks
                `user`; an option is invalid; or the model cannot rank in this way.
        """
        recommender, resolved = self.recommender, self.resolve_options(k, options)
        items = self.find_query_items(item)
        histories = None
        if history is not None:
            histories = recommender.parse_histories([history], [user])
        elif user is not None:
            histories = self.read_user_histories(data, [format_id(user)], (), resolved)[1]
        ranking = find_similar(recommender, items, resolved, together, histories)
        return ranking.to_suggestions(recommender.catalogue)[0]

    def similar_batch(
        self,
        items: Iterable[Key],
        k: int = DEFAULT_K,
        *,
        together: bool = False,
        **options: Unpack[ListKeywords],
    ) -> SuggestionBatch:
        """Find similar items for several items at once.

        Args:
            items: Ids or names.
            k: The length of each list.
            together: As for `similar`.
            **options: The keys of `ListKeywords`. They apply to every list.

        Returns:
            A list of suggestions for each item.

        Raises:
            UserError: As for `similar`.
        """
        resolved, indices = self.resolve_options(k, options), self._find_item_indices(items)
        ranking = find_similar(self.recommender, indices[:, None], resolved, together)
        columns = {"item": [self.items[index] for index in indices.tolist()]}
        return SuggestionBatch(ranking.to_suggestions(self.recommender.catalogue), columns)

    def user_lists(
        self,
        users: Iterable[Key] | None = None,
        k: int = DEFAULT_K,
        *,
        data: Events = None,
        overrides: Sequence[str] = (),
        scheduler: str | None = None,
        **options: Unpack[ListKeywords],
    ) -> RankedLists:
        """Recommend items for known users, from all of their events.

        Args:
            users: User ids, or None for every user of the data.
            k: The length of each list.
            data: A path, or a pandas, Polars or Arrow frame. By default, the run's own data.
            overrides: How to read `data`, if not as in training: `["data.user=Customer"]`.
            scheduler: The address of a Dask scheduler, whose workers then rank the lists. They
                must see the run's directory at the same path.
            **options: The keys of `ListKeywords`. They apply to every list.

        Returns:
            A list for each user, ranked when it is iterated over, converted or written.

        Raises:
            UserError: The data cannot be read or lacks one of `users`, or an option is invalid.
        """
        recommender, resolved = self.recommender, self.resolve_options(k, options)
        user_ids = None if users is None else list(dict.fromkeys(format_keys(users, "users")))
        user_ids, histories = self.read_user_histories(data, user_ids, overrides, resolved)
        recommender.report_fallbacks(recommender.find_fallbacks(histories, resolved))
        if scheduler is None:
            recommender = self._select_recommender(len(user_ids))
        lists = RankedLists.from_histories(recommender, user_ids, histories, resolved)
        if scheduler is not None:
            if resolved.values["approximate"]:
                _ = recommender.history_index  # saved in the run, so that every worker reads it
            model = describe_model(recommender.saved, self._model_path)
            rank_chunks = partial(rank_on_cluster, scheduler, model, histories, resolved)
            lists = replace(lists, rank_chunks=rank_chunks)
        return replace(lists, input_paths=self._list_input_paths(data, options.get("item_file")))

    def item_lists(
        self,
        items: Iterable[Key] | None = None,
        k: int = DEFAULT_K,
        *,
        together: bool = False,
        **options: Unpack[ListKeywords],
    ) -> RankedLists:
        """Find similar items for many items.

        Args:
            items: Ids or names, or None for every item.
            k: The length of each list.
            together: As for `similar`.
            **options: The keys of `ListKeywords`. They apply to every list.

        Returns:
            A list for each item, ranked when it is iterated over, converted or written.

        Raises:
            UserError: As for `similar`.
        """
        resolved = self.resolve_options(k, options)
        if items is None and (notice := self.describe_unfitted_events()):
            self.recommender.notify(notice)
        indices = np.arange(len(self.items)) if items is None else self._find_item_indices(items)
        recommender = self._select_recommender(len(indices))
        lists = RankedLists.from_items(recommender, indices[:, None], resolved, together)
        return replace(lists, input_paths=self._list_input_paths(options.get("item_file")))

    def audience(
        self,
        item: Key,
        k: int = DEFAULT_AUDIENCE_SIZE,
        *,
        include_seen: bool = False,
        data: Events = None,
        overrides: Sequence[str] = (),
    ) -> Audience:
        """Find the users who are likeliest to have an item next.

        Args:
            item: An id or a name.
            k: The number of users.
            include_seen: Also list the users who already have the item.
            data: As for `user_lists`.
            overrides: As for `user_lists`.

        Returns:
            The users with their scores, best first.

        Raises:
            UserError: The item is unknown, `k` is invalid, or the data cannot be read.
        """
        k, catalogue = validate_options({"k": k})["k"], self.recommender.catalogue
        index = catalogue.find(format_id(item))
        user_ids, histories = self.read_user_histories(data, None, overrides)
        recommender = self._select_recommender(len(user_ids))
        members = rank_audience(recommender, index, user_ids, histories, k, include_seen)
        return Audience(members, catalogue.ids[index], self._list_input_paths(data))

    def export(
        self, path: str | os.PathLike[str], *, scoring: bool = False, table: str | None = None
    ) -> None:
        """Write the unit vectors of the items that have one.

        Args:
            path: A file whose extension is .txt (word2vec text), .npz or .parquet; or the URL of a
                PostgreSQL database.
            scoring: Instead, write every item's factors, bias and row of the query table, which
                reproduce the model's scores. A notice names the terms that cannot be exported.
            table: The database's table, whose rows are replaced in one transaction.

        Raises:
            UserError: The model has no such vectors; the format cannot represent them or an id;
                `path` has another extension or is part of a run or its data; or recframe did not
                create `table`.
        """
        if scoring:
            rows = build_scoring_table(self.recommender)
        else:
            vectors, catalogue = self.vectors, self.recommender.catalogue
            if (has_vector := self.recommender.neighbours.learnt) is not None:
                vectors, catalogue = vectors[has_vector], catalogue.filter(has_vector)
            rows = VectorTable.from_catalogue(catalogue, {"vector": vectors})
        self.recommender.notify(rows.write(path, table, self._list_input_paths()))

    def export_queries(
        self,
        path: str | os.PathLike[str],
        *,
        table: str | None = None,
        data: Events = None,
        overrides: Sequence[str] = (),
    ) -> None:
        """Write each known user's query, to multiply by the factors of `export(scoring=True)`.

        Args:
            path: As for `export`.
            table: As for `export`.
            data: As for `user_lists`.
            overrides: As for `user_lists`.

        Raises:
            UserError: As for `export`, or the data cannot be read.
        """
        rows = build_query_table(self.recommender, *self.read_user_histories(data, None, overrides))
        self.recommender.notify(rows.write(path, table, self._list_input_paths(data)))

    def read_user_metrics(
        self, part: Literal["valid", "test", "new_valid", "new_test"] = "test"
    ) -> UserMetrics:
        """Read each evaluated user's value of each metric.

        Args:
            part: "test" or "valid"; with "new_" before it, the users without earlier events.

        Returns:
            A table with the user's id in `user`, and a column for each metric.

        Raises:
            UserError: The run's per_user.npz is missing or damaged; or it has no user ids, as in
                formats 1 and 2, and the data that they are recovered from has changed.
        """
        return UserMetrics(load_user_metrics(self._directory, part, self._read_user_ids))

    # The remaining members serve the commands and the server, and are not public API.

    def describe_unfitted_events(self) -> str | None:
        """Return a notice with the command that fits the held-out events, if there are any."""
        if not (event_count := self.recommender.saved.unfitted_event_count):
            return None
        command = "recframe update run=RUN, where RUN is the run that it was copied from"
        if self._directory.is_run:
            record, path = self._directory.read_record(), str(self._unresolved_path)
            frames = ["frame"] if record["data"]["from_memory"] else []
            for entity in ("item", "user"):
                if record["config"]["data"].get(f"{entity}_file") == IN_MEMORY:
                    frames.append(f"{entity}s={entity}_frame")
            command = f"recframe update {shlex.quote(f'run={path}')}"
            if frames:
                command = f"recframe.update({path!r}, {', '.join(frames)})"
        return (
            f"This model was never fitted on {format_count(event_count, 'event')} held out for the "
            f"test or validation. For a model that has all events, run: {command}"
        )

    def read_histories(
        self, data: Events = None, overrides: Sequence[str] = (), store_url: str | None = None
    ) -> StoredHistories:
        """Read every user's events from `data`, or from the run's own data.

        A server gives its `store_url`, whose events it looks up itself.
        """
        return self._read_stored_histories(data, None, overrides, store_url)

    def read_user_histories(
        self,
        data: Events,
        user_ids: list[str] | None,
        overrides: Sequence[str],
        resolved: ResolvedOptions | None = None,
    ) -> tuple[list[str], Histories]:
        """Return the ids and histories of `user_ids`, or of all users if it is None.

        If `resolved` has a cart or attributes, an unknown user gets an empty history.
        """
        recommender = self.recommender
        stored = self._read_stored_histories(data, user_ids, overrides)
        if user_ids is None:
            user_ids, histories = stored.user_ids, stored.histories
            if notice := self.describe_unfitted_events():
                recommender.notify(notice)
        else:
            allows_new = resolved is not None and bool(resolved.contexts)
            histories = select_users(stored, user_ids, allows_new, recommender.notify)
        user_indices = np.array(list(map(recommender.find_user_index, user_ids)), np.int32)
        return user_ids, replace(histories, users=user_indices)

    def find_query_items(self, items: Key | Iterable[Key]) -> NDArray[np.int64]:
        """Return [1, n] the indices of one list's item or items."""
        is_several = isinstance(items, Iterable) and not isinstance(items, str)
        keys: Any = items if is_several and getattr(items, "ndim", None) != 0 else [items]
        names, recommender = format_keys(keys, "item"), self.recommender
        return np.array([find_query_items(recommender, names, recommender.notify)], np.int64)

    def load_item_table(self, item_file: TableSource, item_column: str | None = None) -> ItemTable:
        """Return the columns for rules."""
        return self._item_tables.load(item_file, item_column)

    def resolve_options(self, k: int, options: ListKeywords) -> ResolvedOptions:
        table = self.load_item_table(options.get("item_file"), options.get("item_column"))
        return self.recommender.resolve_options({"k": k, **options}, table, self.recommender.notify)

    def _recommend(
        self,
        histories: Iterable[Iterable[Event]],
        users: Sequence[Key | None] | None,
        k: int,
        options: ListKeywords,
    ) -> list[Suggestions]:
        recommender, resolved = self.recommender, self.resolve_options(k, options)
        ranking = recommender.recommend(recommender.parse_histories(histories, users), resolved)
        assert ranking.is_fallback is not None
        recommender.report_fallbacks(ranking.is_fallback)
        return ranking.to_suggestions(recommender.catalogue)

    def _select_recommender(self, list_count: int) -> Recommender:
        """With the device "auto", load the model on a GPU if `list_count` lists repay that."""
        if self._selects_device:
            with suppress(torch.OutOfMemoryError):
                if (device := select_scoring_device(list_count, len(self.items))).type != "cpu":
                    return Recommender(self._load_model(device), log_notice)
        return self.recommender

    def _find_item_indices(self, items: Iterable[Key]) -> NDArray[np.int64]:
        keys = format_keys(items, "items")
        return np.array(list(map(self.recommender.find_item_index, keys)), np.int64)

    def _describe(self) -> str:
        parts = [f"{self.recommender.saved.model.name} on {format_count(len(self.items), 'item')}"]
        if self._directory.finished:
            metric = self.metrics["validation_metric"]
            if (value := self.metrics["test"].get(metric)) is not None:
                parts.append(f"test {metric} {value:.4f}")
        return ", ".join([*parts, f"in {self.folder}"])

    def _read_stored_histories(
        self,
        data: Events,
        users: Sequence[str] | None,
        overrides: Sequence[str],
        store_url: str | None = None,
    ) -> StoredHistories:
        saved, data = self.recommender.saved, self.frame if data is None else data
        lacks_where = saved.lacks_where and not self._directory.record.exists()
        if lacks_where and data is not None and "data.where=" not in "".join(overrides):
            raise UserError(
                "This model was trained with a data.where that may identify users, so only its "
                "run records it. Use the run, or add the condition, or add data.where=null."
            )
        with use_entity_frames(user_frame=self.user_frame):
            return read_stored_histories(self._directory, saved, data, users, overrides, store_url)

    def _read_user_ids(self) -> list[str]:
        """Return the ids of the users that the run was trained on, in their training order."""
        try:
            config = resolve_evaluation_config(EvaluateConfig(str(self.folder)), self._directory)
            return load_unchanged(config, self._directory).data.dataset.user_ids
        except UserError as error:
            raise UserError(
                f"{self._directory.per_user} has no user ids, and they cannot be recovered from "
                f"the run's data. {error}"
            ) from error

    def _list_input_paths(self, *sources: Events) -> list[Path]:
        files = [source for source in sources if is_path(source) and not is_url(str(source))]
        paths = [Path(file).expanduser().absolute() for file in files]
        return [*list_run_input_paths(self._directory), *paths]


def _resolve_device(device: str) -> torch.device:
    try:
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises each of these
        reason = str(error).splitlines()[0].partition(". ")[0]
        raise UserError(f"The device {device!r} cannot be used: {reason}. Try cpu.") from error
    return torch.device(device)
