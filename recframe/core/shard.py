"""One rank's part of the training events, under DDP."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from recframe.data.histories import Histories
from recframe.errors import UserError


@dataclass(frozen=True)
class Shard:
    """`job.shard`: one rank's histories, with the statistics of all ranks."""

    histories: Histories  # each has at least two events
    rank_count: int
    counts: NDArray[np.int64]  # [items] over all histories, including those of one event
    event_count: int  # in the shards of all ranks
    exchange_every: float  # see `trainer.exchange_every`

    @classmethod
    def from_histories(
        cls, histories: Histories, rank: int, rank_count: int, exchange_every: float
    ) -> Self:
        """Return the shard of `rank`. Histories are assigned round-robin, longest first.

        Raises:
            UserError: Fewer than `rank_count` histories have two events.
        """
        histories.require_pairs()
        lengths = histories.lengths
        longest_first = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths > 1)]
        if len(longest_first) < rank_count:
            raise UserError(
                f"trainer=ddp gives each of its {rank_count} processes whole histories, and the "
                f"data has only {len(longest_first)} with two events or more. Remove trainer=ddp."
            )
        shard_histories = histories.take(np.sort(longest_first[rank::rank_count]))
        event_count = int(lengths[longest_first].sum())
        return cls(shard_histories, rank_count, histories.counts(), event_count, exchange_every)
