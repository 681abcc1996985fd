"""The integer codes of user attributes, and the schema that assigns them.

The schema is saved with a model, so it holds nothing that only a few users have in common.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import count, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from recframe.data import parallel
from recframe.data.ids import format_id, normalize_id
from recframe.errors import UserError, create_unknown_name_error

MIN_SEGMENT_SIZE = 5  # training users; a rarer value gets the code 0
_MAX_CATEGORY_COUNT = 1000
_MAX_QUANTILE_COUNT = 10
_USERS_PER_QUANTILE = 50  # at least, if there are more than two quantiles
_MAX_DISCRETE_VALUE_COUNT = 24  # up to so many distinct numbers each get a bin


class UserColumn(NamedTuple):
    """A dictionary-encoded attribute, with a row for each user or for each event."""

    indices: NDArray[np.int32]  # in `values`; -1 for a missing value
    values: list[str] | NDArray[np.float64]

    def take(self, rows: Any) -> Self:
        """Select `rows`, which are a mask or indices."""
        select = parallel.compress if rows.dtype == bool else parallel.take
        return self._replace(indices=select(self.indices, rows))


@dataclass(frozen=True)
class UserFeature:
    """One user column. The code 0 stands for a missing, unknown or rare value.

    Attributes:
        name: The column's name.
        categories: The values with the codes 1, 2 and so on, the most common first.
        edges: For a numeric column, the lower bounds of the bins with the codes 2, 3 and so on.
            None for a categorical column.
    """

    name: str
    categories: tuple[str, ...] = ()
    edges: tuple[float, ...] | None = None

    @classmethod
    def fit(cls, name: str, column: UserColumn) -> Self:
        """Return the feature for `column`, which has a row for each training user."""
        indices = column.indices[column.indices >= 0]
        if isinstance(column.values, np.ndarray):
            return cls(name, edges=_fit_edges(np.sort(column.values[indices])))
        user_counts = np.bincount(indices, minlength=len(column.values)).tolist()
        return cls(name, _fit_categories(column.values, user_counts))

    @property
    def code_count(self) -> int:
        """The number of codes, including 0."""
        return 1 + (len(self.categories) if self.edges is None else len(self.edges) + 1)

    @property
    def labels(self) -> list[str]:
        """A description of each code, such as `Germany` or `25 to under 40`."""
        if not self.edges:
            return ["other", *(self.categories if self.edges is None else ["any"])]
        bounds = [f"{edge:.15g}" for edge in self.edges]
        ranges = [f"{low} to under {high}" for low, high in pairwise(bounds)]
        return ["other", f"under {bounds[0]}", *ranges, f"{bounds[-1]} up"]

    def encode_values(self, values: Sequence[Any] | NDArray[np.float64]) -> NDArray[np.int32]:
        """Return the code of each of `values`. A numeric column gives 0 for any other text."""
        if self.edges is None:
            return np.array([self._codes.get(_fold_value(value), 0) for value in values], np.int32)
        numbers = values if isinstance(values, np.ndarray) else list(map(_parse_number, values))
        numbers = np.asarray(numbers, np.float64)  # None becomes NaN
        codes = np.searchsorted(self.edges, numbers, "right") + 1
        return np.where(np.isfinite(numbers), codes, 0).astype(np.int32)

    @cached_property
    def _codes(self) -> dict[str, int]:
        return {_fold_value(category): code for code, category in enumerate(self.categories, 1)}


@dataclass(frozen=True)
class UserSchema:
    """The meaning of `user_features`. Each fit has its own, from its training users.

    Attributes:
        columns: One feature for each column of `user_features`.
    """

    columns: tuple[UserFeature, ...]

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each column."""
        return tuple(column.name for column in self.columns)

    @property
    def code_counts(self) -> tuple[int, ...]:
        """The number of codes of each column, including 0."""
        return tuple(column.code_count for column in self.columns)

    def find_column(self, name: str) -> int:
        """Return the index of the column `name`, ignoring case.

        Raises:
            UserError: There is no such column.
        """
        folded_names = [text.casefold() for text in self.names]
        if (folded_name := name.strip().casefold()) not in folded_names:
            raise create_unknown_name_error("user attribute", name[:80], self.names)
        return folded_names.index(folded_name)

    def select_columns(self, names: Sequence[str]) -> Self | None:
        """Return the schema of the columns `names`, or None if there are none."""
        columns = tuple(self.columns[self.find_column(name)] for name in names)
        return type(self)(columns) if columns else None

    def encode_users(
        self, columns: Mapping[str, UserColumn], users: NDArray[np.integer[Any]]
    ) -> NDArray[np.int32]:
        """Return [users, columns] the codes of the rows `users`; 0 for an absent column."""
        codes = np.zeros((len(users), len(self.columns)), np.int32)
        columns = {name.casefold(): column for name, column in columns.items()}
        for index, feature in enumerate(self.columns):
            if (column := columns.get(feature.name.casefold())) is not None:
                value_codes = np.append(feature.encode_values(column.values), np.int32(0))
                codes[:, index] = value_codes[column.indices[users]]
        return codes

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Self:
        """Invert `dataclasses.asdict`."""
        return cls(
            tuple(
                UserFeature(
                    str(column["name"]),
                    tuple(map(str, column["categories"])),
                    None if column["edges"] is None else tuple(map(float, column["edges"])),
                )
                for column in document["columns"]
            )
        )


def encode_attributes(
    schema: UserSchema | None,
    attributes: Mapping[str, Any] | None,
    stored: Sequence[int] | None = None,
) -> tuple[int, ...]:
    """Encode the attributes of a query.

    Args:
        schema: The model's schema, or None if it has no user features.
        attributes: Values by column name, such as `{"country": "Germany"}`. Case is ignored. A
            missing or unknown value gets the code 0.
        stored: The user's stored codes, for the columns that `attributes` does not name.

    Returns:
        The code for each column of `schema`.

    Raises:
        UserError: A column is unknown, or a value is not a scalar of the column's type.
    """
    if attributes is not None and not isinstance(attributes, Mapping):
        raise UserError('`attributes` must map columns to values, as in {"country": "Germany"}.')
    if schema is None:
        if attributes:
            raise UserError(
                "`attributes` needs a model that was trained with data.user_features, and this "
                "one was not."
            )
        return ()
    codes = list(stored) if stored is not None and len(stored) else [0] * len(schema.columns)
    for name, value in (attributes or {}).items():
        feature = schema.columns[index := schema.find_column(str(name))]
        if isinstance(value, Mapping | list | tuple | set) or getattr(value, "ndim", 0) > 0:
            raise UserError(f"The user attribute {feature.name} takes one value, not several.")
        is_missing = format_id(value) in ("", "<NA>")
        if feature.edges is not None and not is_missing and _parse_number(value) is None:
            raise UserError(
                f"The user attribute {feature.name} takes a number, not {format_id(value)[:80]!r}."
            )
        codes[index] = int(feature.encode_values([value])[0])
    return tuple(map(int, codes))


def _fold_value(value: Any) -> str:
    """Return the key of a category, which ignores case and the kind of space."""
    return " ".join(normalize_id(format_id(value)).casefold().split())


def _parse_number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        return float(value)
    return None


def _fit_categories(texts: Sequence[str], user_counts: Sequence[int]) -> tuple[str, ...]:
    """Return the common values, each in its most common spelling. Ties are broken by text."""
    entries = sorted((-size, text) for text, size in zip(texts, user_counts, strict=True) if size)
    totals: Counter[str] = Counter()
    spellings: dict[str, str] = {}
    for negated_size, text in entries:
        totals[spellings.setdefault(_fold_value(text), text)] -= negated_size
    categories = totals.most_common(_MAX_CATEGORY_COUNT)
    return tuple(text for text, size in categories if size >= MIN_SEGMENT_SIZE)


def _fit_edges(numbers: NDArray[np.float64]) -> tuple[float, ...]:
    """Return the edges for the sorted `numbers`, with `MIN_SEGMENT_SIZE` or more in each bin."""
    if len(numbers) < 2 * MIN_SEGMENT_SIZE:
        return ()
    values, user_counts = np.unique(numbers, return_counts=True)
    is_common = user_counts >= MIN_SEGMENT_SIZE
    if len(values) <= _MAX_DISCRETE_VALUE_COUNT and is_common.mean() > 0.5:
        candidates = values[is_common].tolist()
    else:
        # An exact quantile would be one user's value, so a round number near it is used.
        bin_count = min(max(len(numbers) // _USERS_PER_QUANTILE, 2), _MAX_QUANTILE_COUNT)
        margin = max(len(numbers) // (8 * bin_count), MIN_SEGMENT_SIZE // 2)
        positions = np.arange(1, bin_count) * len(numbers) // bin_count
        lows, highs = numbers[positions - margin], numbers[positions + margin]
        # If one value spans a quantile, as 0 often does, the bin ends after that value.
        next_values = values.take(values.searchsorted(highs, "right"), mode="clip")
        highs = np.where(lows == highs, next_values, highs)
        candidates = list(map(_find_round_number, lows.tolist(), highs.tolist(), strict=True))
    edges, bin_start = [], 0
    for edge in sorted(candidates):
        position = int(numbers.searchsorted(edge))
        if min(position - bin_start, len(numbers) - position) >= MIN_SEGMENT_SIZE:
            edges.append(edge)
            bin_start = position
    return tuple(edges)


def _find_round_number(low: float, high: float) -> float:
    """Return a number in (`low`, `high`] with the fewest digits, or `high` if they are equal."""
    if low == high:
        return high
    middle = low / 2 + high / 2
    candidates = (
        round(value, digits) + 0.0  # without -0.0
        for digits in count(-math.floor(math.log10(max(abs(low), abs(high)))) - 1)
        for value in (middle, high)
    )
    return next(number for number in candidates if low < number <= high)
