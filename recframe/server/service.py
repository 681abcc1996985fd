"""One loaded run with its users' histories and item table, which processes batches of requests."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from starlette.exceptions import HTTPException

from recframe.api.events import NoExportError
from recframe.api.run import Run
from recframe.core.scores import keep_column_major_tables
from recframe.data.catalogue import Catalogue
from recframe.data.ids import normalize_id
from recframe.errors import UserError
from recframe.inference.filters import ItemTable
from recframe.inference.histories import build_histories
from recframe.inference.live_histories import UserState
from recframe.inference.options import compute_batch_key
from recframe.inference.query import Query
from recframe.inference.recommender import Recommender
from recframe.inference.resolution import ResolvedOptions
from recframe.inference.similar import find_query_items, find_similar, pad_query_items
from recframe.inference.suggestions import Ranking
from recframe.runtime.terminal import format_count, log_notice
from recframe.server.cursors import CursorCodec
from recframe.server.item_search import ItemSearch
from recframe.server.schemas import (
    HistoryRequest,
    ItemsRequest,
    ListRequest,
    RecommendRequest,
    RequestModel,
    SimilarRequest,
    UsersRequest,
    ValuesRequest,
)
from recframe.server.users import ExportedHistories, UserLookup
lazy from recframe.store.events import EventStore

type Result = dict[str, Any] | Exception  # a response's content, or the error of that request

_MAX_SEARCH_RESULTS = 20
_MAX_HISTORY_ITEMS = 50
_SCALAR_OPTIONS = {"k", "approximate", "diversity", "max_repeats"}  # none gives a notice
_OUTAGE_NOTICE = "The store is unavailable, so the user's stored events are left out."


@dataclass(frozen=True)
class Sources:
    """What a server loads. No request can change any of it."""

    run: Path
    data: str | Path | None = None  # this and `item_file` may be URLs
    item_file: str | Path | None = None
    device: str = "cpu"
    approximate: bool = False
    overrides: Sequence[str] = ()  # settings for reading the events
    item_column: str | None = None  # the item file's column of ids
    store: EventStore | None = None


class _BatchKey(NamedTuple):
    """What must be equal for lists to be ranked together."""

    options: str
    together: bool | None  # None for recommendations
    has_histories: bool  # False for similar items without a user
    end_time: int | None  # of the data that the histories come from
    mask_id: int | None  # an index searches under one mask at a time


class _PendingList(NamedTuple):
    request_index: int
    query: Query
    options: ResolvedOptions
    notices: list[str]
    cursor: str | None


@dataclass(frozen=True)
class Service:
    sources: Sources
    run: Run
    recommender: Recommender
    stored: ExportedHistories | None
    table: ItemTable
    has_vectors: bool
    popularity_order: NDArray[np.int64]  # [items] most events first
    cursors: CursorCodec | None  # only with a store

    @classmethod
    def load(cls, sources: Sources, needs_users: bool = False) -> Self:
        """Load and warm up everything, so that no request waits for it."""
        run = Run(sources.run, sources.device)
        table = run.load_item_table(sources.item_file, sources.item_column)
        try:
            stored = _read_export(run, sources)
        except UserError as error:
            if sources.data or sources.overrides or needs_users:
                raise
            stored = None
            log_notice(
                f"{error}\nServing without stored histories, so requests must give their own."
            )
        saved = run.recommender.saved
        recommender = Recommender(saved, log_notice, accepts_names=False)
        has_vectors = saved.model.item_vectors() is not None
        order = np.argsort(-saved.counts, kind="stable")
        cursors = CursorCodec(saved.catalogue.ids) if sources.store else None
        service = cls(sources, run, recommender, stored, table, has_vectors, order, cursors)
        service._warm_up_model()
        if notice := run.describe_unfitted_events():
            log_notice(notice)
        return service

    def reload_item_file(self) -> Self:
        """Return this service with its item file read again."""
        table = self.run.load_item_table(self.sources.item_file, self.sources.item_column)
        return replace(self, table=table)

    def reload_histories(self) -> Self:
        """Return this service with its users' histories read again."""
        return replace(self, stored=_read_export(self.run, self.sources))

    def describe(self) -> str:
        saved = self.recommender.saved
        items = format_count(len(saved.catalogue), "item")
        users = f" and {format_count(len(self.stored.user_ids), 'user')}" if self.stored else ""
        return f"{saved.model.name} with {items}{users}{' (synthetic)' if saved.synthetic else ''}"

    def get_info(self) -> dict[str, Any]:
        saved = self.recommender.saved
        return {
            "run": self.run.folder.name,
            "model": saved.model.name,
            "items": len(saved.catalogue),
            "users": len(self.stored.user_ids) if self.stored else 0,
            "columns": list(self.table.columns),
            "attributes": {
                feature.name: list(feature.categories) if feature.edges is None else None
                for feature in (saved.user_schema.columns if saved.user_schema else ())
            },
            "item_column": self.table.id_column,
            "unfitted_events": saved.unfitted_event_count,
            "vectors": self.has_vectors,
            "repeats": not saved.hide_seen,
            "approximate": self.sources.approximate,
            "synthetic": saved.synthetic,
            "store": self.sources.store is not None,
        }

    def process_batch(self, requests: Sequence[RequestModel]) -> list[Result]:
        """Return a result for each request. An error in one does not affect the others."""
        results: dict[int, Result] = {}
        batches: dict[_BatchKey, list[_PendingList]] = {}
        states = self._look_up_users(requests)
        for index, (request, state) in enumerate(zip(requests, states, strict=True)):
            try:
                if isinstance(request, ListRequest):
                    key, pending = self._parse_list_request(index, request, state)
                    batches.setdefault(key, []).append(pending)
                else:
                    results[index] = self._search(request, state)
            except Exception as error:
                results[index] = error
        for key, batch in batches.items():
            results |= self._rank_isolating_errors(key, batch)
        return [results[index] for index in range(len(requests))]

    def _look_up_users(self, requests: Sequence[RequestModel]) -> list[UserState | None]:
        """Return what the store has for each request's user, from one query for all of them."""
        if self.sources.store is None:
            return [None] * len(requests)
        users, impression_users = [], set()
        for request in requests:
            user = vars(request).get("user") or ""
            users.append("" if "\0" in user else normalize_id(user.strip()))  # NUL is never stored
            if users[-1] and vars(request).get("max_impressions"):
                impression_users.add(users[-1])
        states = self.sources.store.look_up_users(set(users) - {""}, impression_users)
        return list(map(states.get, users))

    def _parse_list_request(
        self, index: int, request: ListRequest, state: UserState | None
    ) -> tuple[_BatchKey, _PendingList]:
        notices: list[str] = []
        if request.approximate and not self.sources.approximate:
            notices.append("The list is exact: the server was started without --approximate.")
        approximate = self.sources.approximate and request.approximate is not False
        values = request.get_options() | {"approximate": approximate}
        if values.keys() <= _SCALAR_OPTIONS:
            options, options_key = self._resolve_scalar_options(*values.items())
        else:
            options = self.recommender.resolve_options(values, self.table, notices.append)
            options_key = compute_batch_key(options.values)
        if request.cursor is not None or request.max_impressions is not None:
            options = self._hide_shown_items(options, request, state)
            options_key = compute_batch_key(options.values)
        query, together, end_time = Query(), None, None
        has_histories = (request.user, request.history, request.attributes) != (None,) * 3
        if has_histories:
            query, end_time = self._parse_history(request, state, notices)
        if isinstance(request, SimilarRequest):
            query = query._replace(similar_to=self._find_query_items(request, notices))
            together = request.together
        mask_id = id(options.candidates.mask) if approximate else None
        key = _BatchKey(
            options_key,
            together,
            has_histories or together is None,
            end_time,
            mask_id,
        )
        return key, _PendingList(index, query, options, notices, request.cursor)

    def _find_query_items(self, request: SimilarRequest, notices: list[str]) -> list[int]:
        keys = request.query_items
        if all(self.recommender.resolver.find_item(key.strip()) is None for key in keys):
            raise HTTPException(404, f"The model knows no item with the id {keys[0]!r}.")
        return find_query_items(self.recommender, keys, notices.append)

    def _hide_shown_items(
        self, options: ResolvedOptions, request: ListRequest, state: UserState | None
    ) -> ResolvedOptions:
        """Exclude the items of earlier pages, and those that the user has ignored."""
        if self.cursors is None:
            raise UserError("cursor and max_impressions need a server started with --store.")
        items, listed_count = self.cursors.decode(request.cursor or "")
        if request.max_impressions is not None:
            if request.user is None:
                raise UserError("max_impressions needs a user.")
            if state:
                ignored = self._users.find_ignored_items(
                    request.user, state, request.max_impressions
                )
                items = np.union1d(items, np.array(ignored, np.int64))
        return options.hide_items(items, listed_count)

    def _parse_history(
        self, request: ListRequest, state: UserState | None, notices: list[str]
    ) -> tuple[Query, int | None]:
        """Return the stored history followed by the request's, and the export's end time."""
        query, end_time = Query(), None
        if request.user is not None:
            has_histories = self.stored or self.sources.store
            if (
                not has_histories
                and (request.history, request.cart, request.attributes) == (None,) * 3
            ):
                raise UserError("The server has no stored histories. Start it with --data.")
            query, end_time, is_known = self._users.build_query(request.user, state, notices.append)
            if state and not state.is_complete:
                notices.append(_OUTAGE_NOTICE)
            elif not is_known:
                notices.append(f"The user {request.user!r} has no stored history.")
        if request.history:
            (parsed,) = self.recommender.parse_queries(
                [request.history], [None], notices.append, query.events, end_time
            )
            query = Query(parsed.events, query.user_index, user_features=query.user_features)
        return query, end_time

    def _rank_isolating_errors(
        self, key: _BatchKey, batch: list[_PendingList]
    ) -> dict[int, Result]:
        try:
            return self._rank(key, batch)
        except Exception as error:
            if len(batch) == 1:
                return {batch[0].request_index: error}
        results: dict[int, Result] = {}
        for pending in batch:  # one request may have failed the batch, so retry each alone
            results |= self._rank_isolating_errors(key, [pending])
        return results

    def _rank(self, key: _BatchKey, batch: list[_PendingList]) -> dict[int, Result]:
        recommender, queries = self.recommender, [pending.query for pending in batch]
        options = ResolvedOptions.stack([pending.options for pending in batch])
        histories = None
        if key.has_histories:
            histories = build_histories(recommender.saved, queries, key.end_time)
        if key.together is None:
            assert histories is not None
            ranking = recommender.recommend(histories, options)
        else:
            items = pad_query_items([query.similar_to for query in queries])
            ranking = find_similar(recommender, items, options, key.together, histories)
        lists = _format_lists(ranking, recommender.catalogue)
        answers: list[dict[str, Any]] = [
            {"items": entries, "notices": pending.notices}
            for pending, entries in zip(batch, lists, strict=True)
        ]
        if self.cursors:
            cursors = self.cursors.extend([pending.cursor for pending in batch], ranking.items)
            for answer, cursor in zip(answers, cursors, strict=True):
                answer["cursor"] = cursor
        if ranking.is_fallback is not None:
            for row in ranking.is_fallback.nonzero()[0]:
                batch[row].notices.append(recommender.describe_fallback())
                answers[row]["fallback"] = True
        return {
            pending.request_index: answer for pending, answer in zip(batch, answers, strict=True)
        }

    def _search(self, request: RequestModel, state: UserState | None) -> dict[str, Any]:
        if isinstance(request, UsersRequest):
            return {"users": self._search_users(request.q.strip())}
        if isinstance(request, HistoryRequest):
            notices = [_OUTAGE_NOTICE] if state and not state.is_complete else []
            query, _, is_known = self._users.build_query(request.user, state, notices.append)
            if not is_known:
                raise HTTPException(404, f"The user {request.user!r} has no stored history.")
            end = max(len(query.events) - request.offset, 0)
            events = query.events[max(end - _MAX_HISTORY_ITEMS, 0) : end]
            items = self._item_search.describe_items([event[0] for event in events])
            answer = {"items": items, "events": len(query.events)}
            return answer | {"notices": notices} if notices else answer
        if isinstance(request, ValuesRequest):
            return self._item_search.find_values(request)
        assert isinstance(request, ItemsRequest)
        return self._item_search.find_items(request)

    @cached_property
    def _item_search(self) -> ItemSearch:
        return ItemSearch(self.recommender.catalogue, self.table, self.popularity_order)

    @cached_property
    def _resolve_scalar_options(self) -> Callable[..., tuple[ResolvedOptions, str]]:
        """A cache from the pairs of `_SCALAR_OPTIONS` to the resolved options and their key."""
        recommender, table = self.recommender, self.table

        @lru_cache(64)
        def resolve_pairs(*pairs: tuple[str, Any]) -> tuple[ResolvedOptions, str]:
            options = recommender.resolve_options(dict(pairs), table, log_notice)
            return options, compute_batch_key(options.values)

        return resolve_pairs

    @cached_property
    def _users(self) -> UserLookup:
        return UserLookup(self.recommender, self.stored)

    def _search_users(self, prefix: str) -> list[str]:
        """Return the export's users that are not erased, and then the store's."""
        users, store = self._users.iterate_matches(prefix), self.sources.store
        if store is None or "\0" in prefix:
            return list(islice(users, _MAX_SEARCH_RESULTS))
        users = (user for user in users if not store.is_erased(normalize_id(user)))
        matches = [*islice(users, _MAX_SEARCH_RESULTS), *store.search_users(prefix)]
        return list(dict.fromkeys(matches))[:_MAX_SEARCH_RESULTS]

    def _warm_up_model(self) -> None:
        """Rank lists of each kind, which builds the indexes and raises for a broken model."""
        saved, items = self.recommender.saved, self.popularity_order
        ids, user = saved.catalogue.ids, (saved.user_ids or [""])[0]
        items_with_vectors = items if saved.learnt is None else items[saved.learnt[items]]
        requests: list[RequestModel] = [RecommendRequest(user=user, history=[ids[items[0]]])]
        if self.has_vectors and len(items_with_vectors):
            requests.append(SimilarRequest(item=ids[items_with_vectors[0]]))
        with keep_column_major_tables():  # which only a batch of several lists uses
            results = self.process_batch(requests * 2)
        for result in results:
            if isinstance(result, Exception):
                raise result


def _format_lists(ranking: Ranking, catalogue: Catalogue) -> list[list[dict[str, Any]]]:
    if ranking.reasons is not None:
        return [[entry.as_dict() for entry in row] for row in ranking.to_suggestions(catalogue)]
    ids, names = catalogue.ids, catalogue.names  # The same dicts, in a third of the time.
    return [
        [
            {"item": ids[item], "name": names[item] if names else None, "score": score}
            for item, score in zip(items, scores, strict=True)
            if item >= 0
        ]
        for items, scores in zip(ranking.items.tolist(), ranking.scores.tolist(), strict=True)
    ]


def _read_export(run: Run, sources: Sources) -> ExportedHistories | None:
    """Read the users' histories, without the store's events. Return None if there are no others."""
    store_url = str(sources.store.database.url) if sources.store else None
    try:
        stored = run.read_histories(sources.data, sources.overrides, store_url)
    except NoExportError:
        return None
    return ExportedHistories.from_stored(stored)
