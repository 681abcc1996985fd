"""List options in a model's terms: ids, names and columns resolved to indices and arrays."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recframe.artifacts.saved_model import SavedModel
from recframe.data.ids import find_id_index, format_id
from recframe.data.limits import MAX_HISTORY
from recframe.data.user_features import encode_attributes
from recframe.errors import UserError, format_list
from recframe.inference.boost import Boost
from recframe.inference.filters import ItemTable
from recframe.inference.options import ListOptions, validate_options
from recframe.inference.query import Key, format_keys
from recframe.inference.quotas import ItemGroups
from recframe.ranking import CandidateFilter
from recframe.ranking.allowed import Mask

type Notify = Callable[[str], None]  # receives a notice when part of the input cannot be used

_MAX_SPARSE_EXCLUSIONS = 128  # more excluded items than this become a mask over all items
_ALL_CANDIDATES = CandidateFilter()


class Rules(NamedTuple):
    """The options that `ListSelector` applies, which are equal for all lists of a batch."""

    boost: Boost = Boost()
    pins: Mapping[int, int] = {}  # item index to rank, in order of rank
    limits: Sequence[tuple[ItemGroups, int]] = ()  # of `max_per`

    @property
    def is_empty(self) -> bool:
        return not (self.boost.weights or self.pins or self.limits)


class Context(NamedTuple):
    """The options that extend a list's query."""

    cart: Sequence[str] = ()  # item ids
    feature_codes: Mapping[int, int] = {}  # of `attributes`, by the index of the user column


_NO_RULES, _NO_CONTEXT = Rules(), Context()


class ResolvedOptions(NamedTuple):
    values: ListOptions  # validated, with defaults
    candidates: CandidateFilter
    rules: Rules = _NO_RULES
    contexts: Sequence[Context] = ()  # none; one for all lists; or one for each

    @classmethod
    def stack(cls, options: Sequence[ResolvedOptions]) -> ResolvedOptions:
        """Combine the `options` of single lists, whose `compute_batch_key` must be equal."""
        if len(options) == 1:
            return options[0]
        candidates = CandidateFilter.stack([resolved.candidates for resolved in options])
        contexts = []
        if any(resolved.contexts for resolved in options):
            contexts = [(resolved.contexts or [_NO_CONTEXT])[0] for resolved in options]
        return cls(options[0].values, candidates, options[0].rules, contexts)

    def hide_items(self, items: NDArray[np.int64], listed_count: int = 0) -> ResolvedOptions:
        """Return one list's options with `items` excluded too.

        `listed_count` is the length of the earlier pages, from whose start pinned ranks count.
        """
        mask, excluded = self.candidates.mask, self.candidates.excluded
        if len(items):
            excluded = items if excluded is None else np.concatenate([excluded, items])
        hidden = self._replace(candidates=CandidateFilter(mask, excluded))
        if not listed_count or not self.rules.pins:
            return hidden
        pins = {item: rank - listed_count for item, rank in self.rules.pins.items()}
        values = self.values.copy()
        values["pin"] = {key: rank - listed_count for key, rank in (values["pin"] or {}).items()}
        return hidden._replace(values=values, rules=self.rules._replace(pins=pins))


@dataclass(frozen=True)
class OptionResolver:
    """Resolves options for one model. Unless `accepts_names`, items are looked up only by id."""

    saved: SavedModel
    accepts_names: bool

    def resolve(
        self, values: dict[str, Any], item_table: ItemTable, notify: Notify
    ) -> ResolvedOptions:
        """Validate the list options `values`, and look up their columns in `item_table`."""
        options, catalogue = validate_options(values), self.saved.catalogue
        options["k"] = min(options["k"], len(catalogue))
        cart: list[int] = []
        if options["cart"] is not None:
            keys = format_keys(options["cart"], "cart")
            if len(keys) > MAX_HISTORY:
                raise UserError(
                    f"`cart` has {len(keys):,} items, and the limit is {MAX_HISTORY:,}."
                )
            cart = [index for _, index in self.find_items(keys, "cart", notify)]
        contexts = []
        if options["cart"] is not None or options["attributes"] is not None:
            feature_codes = self._encode_attributes(options["attributes"] or {}, notify)
            contexts = [Context([catalogue.ids[item] for item in cart], feature_codes)]
        candidates = self._resolve_candidates(options, cart, item_table, notify)
        rules = _NO_RULES
        if options["boost"] or options["pin"] or options["max_per"]:
            rules = self._resolve_rules(options, item_table, notify)
        return ResolvedOptions(options, candidates, rules, contexts)

    def find_item(self, key: str) -> int | None:
        """Return the index of the item `key`, or None. An ambiguous name is an error."""
        catalogue = self.saved.catalogue
        if key in catalogue.indices:
            return catalogue.indices[key]
        return (
            catalogue.lookup(key) if self.accepts_names else find_id_index(catalogue.indices, key)
        )

    def find_items(self, keys: Sequence[str], option: str, notify: Notify) -> list[tuple[str, int]]:
        """Return each known one of `keys` with its index, and send a notice for the others."""
        matches = [(key, self.find_item(key)) for key in keys]
        _report_unknown_items([key for key, index in matches if index is None], option, notify)
        return [(key, index) for key, index in matches if index is not None]

    def _encode_attributes(self, attributes: Mapping[str, Any], notify: Notify) -> dict[int, int]:
        schema = self.saved.user_schema
        codes, feature_codes = encode_attributes(schema, attributes), {}
        for name, value in attributes.items():
            assert schema is not None
            column = schema.find_column(str(name))
            if text := format_id(value):  # an empty value leaves the stored one
                feature_codes[column] = codes[column]
                if not codes[column]:
                    notify(f"Too few training users had {name} {text[:80]!r}, so it is ignored.")
        return feature_codes

    def _resolve_candidates(
        self, options: ListOptions, cart: list[int], item_table: ItemTable, notify: Notify
    ) -> CandidateFilter:
        mask = excluded = None
        filters, only, exclude = options["filters"], options["only"], options["exclude"]
        if filters is not None and (conditions := tuple(format_keys(filters, "filters"))):
            mask = item_table.compute_mask(conditions, notify)
            if not mask.any():
                notify(f"No item passes {' and '.join(map(repr, conditions))}.")
        if only is not None:
            if not (included := self._match_items(only, "only", notify)):
                example = self.saved.catalogue.ids[0]
                raise UserError(
                    f"The model knows no item in `only`. Its ids look like {example!r}."
                )
            mask = self._build_mask(included) & (True if mask is None else mask)
        hidden = cart if exclude is None else cart + self._match_items(exclude, "exclude", notify)
        if len(hidden) > _MAX_SPARSE_EXCLUSIONS:
            mask = ~self._build_mask(hidden) & (True if mask is None else mask)
        elif hidden:
            excluded = np.array(hidden, np.int64)
        if mask is None and excluded is None:
            return _ALL_CANDIDATES
        return CandidateFilter(mask, excluded)

    def _resolve_rules(self, options: ListOptions, item_table: ItemTable, notify: Notify) -> Rules:
        weights, percentiles = [], []
        for name, weight in (options["boost"] or {}).items():
            values = item_table.get_filter_column(name).get_percentiles(is_descending=weight < 0)
            if weight:
                weights.append(abs(weight))
                percentiles.append(values)
        ranks = {format_id(key): int(rank) for key, rank in (options["pin"] or {}).items()}
        keys = [key for key, _ in sorted(ranks.items(), key=itemgetter(1))]
        pins: dict[int, int] = {}
        for key, item in self.find_items(keys, "pin", notify):
            pins.setdefault(item, ranks[key])  # an item may be named by both its id and its name
        limits = [
            (item_table.get_filter_column(name).item_groups, limit)
            for name, limit in (options["max_per"] or {}).items()
        ]
        return Rules(Boost(weights, percentiles), pins, limits)

    def _match_items(self, keys: Iterable[Key], option: str, notify: Notify) -> list[int]:
        """Return the indices of all items that `keys` name. A name may match several."""
        catalogue, indices, unknown_keys = self.saved.catalogue, [], []
        for key in format_keys(keys, option):
            if (index := find_id_index(catalogue.indices, key)) is not None:
                indices.append(index)
            elif self.accepts_names and (matches := catalogue.find_matches(key)):
                indices += matches
            else:
                unknown_keys.append(key)
        _report_unknown_items(unknown_keys, option, notify)
        return indices

    def _build_mask(self, items: list[int]) -> Mask:
        mask = np.zeros(len(self.saved.catalogue), bool)
        mask[items] = True
        return mask


def quote_keys(keys: Iterable[str]) -> str:
    return format_list(list(map(repr, keys)), 5)


def _report_unknown_items(keys: Sequence[str], option: str, notify: Notify) -> None:
    if keys:
        notify(f"In `{option}`, but unknown to the model: {quote_keys(keys)}.")
