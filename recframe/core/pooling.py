"""The description of a query that is a weighted sum of item vectors, for `export --scoring`."""

from dataclasses import dataclass

from recframe.core.batch import Tensor


@dataclass(frozen=True)
class QueryPooling:
    """A query that pools the rows of a history's events, with the weights (1 + age)^-recency.

    Attributes:
        table: [items, dim] The row of each item.
        recency: The exponent of the weights.
        age_limit: If set, only the events whose age is below it count.
        norm: If set, the weighted sum is scaled to this length. Otherwise it is averaged.
    """

    table: Tensor
    recency: float
    age_limit: int | None = None
    norm: float | None = None
