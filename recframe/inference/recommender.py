"""A loaded model: converting queries to its indices, and ranking their lists."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recframe.artifacts.saved_model import SavedModel
from recframe.data.histories import Histories
from recframe.data.ids import find_id_index, format_id
from recframe.errors import UserError
from recframe.inference.approximate import load_history_index, load_item_index
from recframe.inference.diversity import diversify, get_candidate_count
from recframe.inference.filters import ItemTable
from recframe.inference.histories import (
    build_histories,
    convert_to_model_format,
    describe_unknown_items,
    describe_unknown_kinds,
    get_indexed_events,
    index_history,
)
from recframe.inference.options import ListOptions
from recframe.inference.query import Event, IndexedEvent, Key, Query
from recframe.inference.reasons import find_reasons
from recframe.inference.repeats import limit_repeats
from recframe.inference.resolution import Notify, OptionResolver, ResolvedOptions
from recframe.inference.selection import ListSelector, ScoredBatch
from recframe.inference.suggestions import Ranking
from recframe.ranking import CandidateFilter, Neighbours, Ranker, TopK
from recframe.ranking.top import Search, select_top_k


class Recommender:
    def __init__(self, saved: SavedModel, notify: Notify, accepts_names: bool = True) -> None:
        """Unless `accepts_names`, items are looked up only by id."""
        self.saved, self.catalogue, self.notify = saved, saved.catalogue, notify
        self.resolver = OptionResolver(saved, accepts_names)
        self.ranker = Ranker(saved.model, saved.fallback, saved.hide_seen)
        self.unseen_ranker = Ranker(saved.model, saved.fallback, hide_seen=True)

    @cached_property
    def neighbours(self) -> Neighbours:
        vectors = self.saved.model.item_vectors()
        if vectors is None:
            raise UserError(
                f"The model {self.saved.model.name} has no item vectors, which similar items, "
                "diversity and export need. Train item2vec, or ask what is bought together."
            )
        return Neighbours(vectors, self.saved.learnt)

    @cached_property
    def item_table(self) -> ItemTable:
        return ItemTable.load(self.saved)

    @cached_property
    def history_index(self) -> Search:
        search, notice = load_history_index(self.saved, self.ranker)
        self.notify(notice)
        return search

    @cached_property
    def item_index(self) -> Search:
        search, notice = load_item_index(self.saved, self.neighbours)
        self.notify(notice)
        return search

    def resolve_options(
        self, values: dict[str, Any], item_table: ItemTable, notify: Notify
    ) -> ResolvedOptions:
        """Validate the list options `values`, and look up their columns in `item_table`."""
        return self.resolver.resolve(values, item_table, notify)

    def find_item_index(self, item: str) -> int:
        """Return the index of an item to find similar ones for. It must have a vector."""
        index = self.catalogue.find(item)
        if self.saved.learnt is not None and not self.saved.learnt[index]:
            raise UserError(
                f"The item {self.catalogue.get_label(index)!r} never shared a history with "
                "another, so the model has learnt nothing about it, and it has no vector."
            )
        return index

    def find_user_index(self, user: Key | None) -> int:
        """Return the index of the model's weights for `user`, or -1 if it has none."""
        if user is None or not self._user_indices:
            return -1
        index = find_id_index(self._user_indices, format_id(user))
        return -1 if index is None else index

    def parse_queries(
        self,
        histories: Sequence[Iterable[Event]],
        users: Sequence[Key | None],
        notify: Notify,
        stored_events: Sequence[IndexedEvent] = (),
        end_time: int | None = None,
    ) -> list[Query]:
        """Return a query for each history, without the events that the model does not know.

        Each history is appended to `stored_events`, which come from data that ends at `end_time`.
        """
        if len(users) != len(histories):
            raise UserError(f"There are {len(histories):,} histories but {len(users):,} users.")
        unknown_items: dict[str, None] = {}
        unknown_kinds: dict[str, None] = {}
        indices = self.catalogue.indices

        def find_item(key: str) -> int | None:
            if key in indices:
                return indices[key]
            if (index := self.resolver.find_item(key)) is None:
                unknown_items[key] = None
            return index

        queries = [
            Query(
                index_history(
                    self.saved, history, find_item, stored_events, end_time, unknown_kinds
                ),
                self.find_user_index(user),
            )
            for history, user in zip(histories, users, strict=True)
        ]
        if unknown_kinds:
            notify(describe_unknown_kinds(unknown_kinds, self.saved.events))
        if unknown_items:
            notify(describe_unknown_items(unknown_items))
        return queries

    def parse_histories(
        self, histories: Iterable[Iterable[Event]], users: Sequence[Key | None] | None = None
    ) -> Histories:
        """Return `histories` as one batch, with notices for the batch as a whole."""
        histories = list(histories)
        users = [None] * len(histories) if users is None else users
        return build_histories(self.saved, self.parse_queries(histories, users, self.notify))

    def find_unscored(self, histories: Histories) -> NDArray[np.bool_]:
        """Return [histories] whether the model can use neither the events nor the user features."""
        is_unscored = ~self.ranker.find_scorable(histories)
        if histories.user_features is not None and self.saved.model.scores_new_users:
            is_unscored &= ~histories.user_features.any(1)
        return is_unscored

    def find_fallbacks(self, histories: Histories, resolved: ResolvedOptions) -> NDArray[np.bool_]:
        """Return [histories] the `is_fallback` that `recommend` gives, without ranking."""
        if not resolved.contexts:
            return self.find_unscored(histories)
        is_fallback = ~self.ranker.find_scorable(histories)
        (rows,) = is_fallback.nonzero()
        extended = self.extend_histories(histories.take(rows), resolved)
        is_fallback[rows] = self.find_unscored(extended)
        return is_fallback

    def report_fallbacks(self, is_fallback: NDArray[np.bool_]) -> None:
        """Send a notice if any of a batch's lists is a fallback."""
        if count := np.count_nonzero(is_fallback):
            total = len(is_fallback)
            scope = f" for {count:,} of {total:,} histories" if total > 1 else ""
            self.notify(self.describe_fallback(scope))

    def describe_fallback(self, scope: str = "") -> str:
        period = " of late" if self.saved.events.dated else ""
        cause = "the history has no item that the model knows"
        if self.saved.model.needs_user:
            cause += ", or the model does not know the user"
        return f"Gave the most popular items{period}{scope}: {cause}."

    def recommend(self, histories: Histories, resolved: ResolvedOptions) -> Ranking:
        options, candidates = resolved.values, resolved.candidates
        histories = self.extend_histories(histories, resolved)
        search = self.history_index if options["approximate"] else self.ranker.exact
        max_repeats = None if self.saved.hide_seen else options["max_repeats"]

        def rank(k: int) -> TopK:
            def rank_unseen(rows: NDArray[np.int64]) -> TopK:
                subset = histories.take(rows)
                return self.unseen_ranker.top(subset, k, candidates.take(rows), search)

            top = self.ranker.top(histories, k, candidates, search)
            if max_repeats is None:
                return top
            return limit_repeats(top, histories, max_repeats, rank_unseen)

        if resolved.rules.is_empty:
            top = self.rank_diverse(rank, options)
        else:
            vectors = self.neighbours.vectors if options["diversity"] else None
            seen = None if max_repeats is None else histories.seen
            batches = iterate_scored_batches(self.ranker, histories, candidates, search)
            top = ListSelector(resolved, vectors, seen).select(batches, len(histories))
        reasons = None
        if options["explain"]:
            is_personalized = self.is_personalized
            reasons = find_reasons(self.ranker, histories, top.items, candidates, is_personalized)
        return Ranking(*top, reasons, self.find_unscored(histories))

    def extend_histories(self, histories: Histories, resolved: ResolvedOptions) -> Histories:
        """Return `histories` with the `cart` and `attributes` of `resolved`."""
        if not (contexts := resolved.contexts):
            return histories
        if len(contexts) == 1:
            contexts = [contexts[0]] * len(histories)
        features = histories.user_features
        if features is not None:
            features = features.copy()
            for row, context in enumerate(contexts):
                for column, code in context.feature_codes.items():
                    features[row, column] = code
        if any(context.cart for context in contexts):
            queries = [
                Query(self._append_cart(histories, row, context.cart), user)
                for row, (context, user) in enumerate(zip(contexts, histories.users, strict=True))
            ]
            histories = build_histories(self.saved, queries, histories.as_of)
        return replace(histories, user_features=features)

    def rank_diverse(self, rank: Callable[[int], TopK], options: ListOptions) -> TopK:
        """Return the top `k` under `diversity`. `rank(n)` returns the top n by score."""
        k, diversity = options["k"], options["diversity"]
        if not diversity:
            return rank(k)
        vectors = self.neighbours.vectors
        return diversify(rank(get_candidate_count(k)), vectors, k, diversity)

    def build_item_histories(self, items: NDArray[np.int64]) -> Histories:
        """Return a new user's history for each row of `items`, which is padded with -1."""
        lists = [[item for item in row if item >= 0] for row in items.tolist()]
        histories = convert_to_model_format(self.saved, Histories.from_lists(lists, 0))
        features = None
        if schema := self.saved.user_schema:
            features = np.zeros((len(items), len(schema.columns)), np.int32)
        return replace(histories, users=np.full_like(histories.users, -1), user_features=features)

    def _append_cart(
        self, histories: Histories, row: int, cart: Sequence[str]
    ) -> list[IndexedEvent]:
        events = get_indexed_events(histories, row)
        end_time = histories.as_of or self.saved.events.end
        if end_time is not None:
            end_time = max([end_time, *(event[2] for event in events)])
        return index_history(self.saved, cart, self.catalogue.indices.get, events, end_time)

    @cached_property
    def is_personalized(self) -> bool:
        """Whether scores depend on the history, tested on the 32 most popular items."""
        if self.saved.model.needs_user:
            return False
        items = np.argsort(-self.saved.counts, kind="stable")[:32]
        batches = self.ranker.iterate_scores(self.build_item_histories(items[:, None]))
        scores = np.vstack([batch.cpu().numpy() for _, batch in batches])
        scores[np.arange(len(items)), items] = np.nan
        return len(items) < 3 or bool((np.nanmax(scores, 0) != np.nanmin(scores, 0)).any())

    @cached_property
    def _user_indices(self) -> dict[str, int]:
        return {user: index for index, user in enumerate(self.saved.user_ids or [])}


def iterate_scored_batches(
    ranker: Ranker, histories: Histories, candidates: CandidateFilter, search: Search
) -> Iterator[ScoredBatch]:
    for rows, batch, scores in ranker.iterate_batches(histories, candidates):
        # `search` may hold the model's item factors, which are not those of the fallback.
        batch_search = search if ranker.find_scorable(batch.histories)[0] else select_top_k
        yield ScoredBatch(rows, scores, batch.allowed, batch.hidden, batch_search)
