"""A sample of a log's rows, by which a later log's missing and new events are found.

A row's key is a hash of its item id and time or, in a log without times, of its item and user ids.
The sample holds the smallest keys, so two logs sample the same rows whatever their order. Rows are
taken as read: repeats, returns and minimum counts would make one row depend on others.
"""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from recframe.artifacts.atomic import write_atomically
from recframe.data import parallel
from recframe.data.dataset import Dataset
from recframe.data.ids import normalize_ids
from recframe.data.log import Log
from recframe.data.mapped import allocate_array
from recframe.errors import UserError

MAX_KEY_COUNT = 65_536
_MAX_KEY = np.iinfo(np.uint64).max
_START_QUANTILE = 0.001  # A few old rows must not extend the period that a log covers.

type Keys = NDArray[np.uint64]


class RowHasher:
    """Computes the keys of a log's rows."""

    def __init__(self, log: Log, has_user_ids: bool) -> None:
        self.log = log
        self._item_hashes = _hash_ids(log.catalogue.ids)
        self._user_hashes = np.zeros(0, np.uint64)
        if log.times is None and has_user_ids:
            self._user_hashes = _hash_ids(log.user_ids)
        elif log.times is None:  # A basket's id is its line number, so hash its items instead.
            self._user_hashes = np.zeros(len(log.user_ids), np.uint64)
            for rows in parallel.split_events(len(log.items)):
                np.add.at(self._user_hashes, log.users[rows], self._item_hashes[log.items[rows]])

    def iterate_keys(self) -> Iterator[tuple[Keys, NDArray[np.int64]]]:
        """Yield the keys and times of each chunk of rows. Times are 0 if the log has none."""
        log = self.log

        def hash_rows(rows: slice) -> tuple[Keys, NDArray[np.int64]]:
            if log.times is None:
                context = self._user_hashes.take(log.users[rows])
                times = np.zeros(len(context), np.int64)
            else:
                times = log.times[rows]
                context = times.astype(np.uint64)
            return _mix_bits(self._item_hashes.take(log.items[rows]) + _mix_bits(context)), times

        return parallel.stream_chunks(hash_rows, parallel.split_events(len(log.items)))

    def compute_event_keys(self, dataset: Dataset) -> Keys:
        """Return the key of each event of `dataset`, prepared from this log without times."""
        indices = {user: index for index, user in enumerate(self.log.user_ids)}
        user_hashes = _mix_bits(self._user_hashes[[indices[user] for user in dataset.user_ids]])
        item_hashes, histories = _hash_ids(dataset.catalogue.ids), dataset.histories
        return parallel.map_values(
            lambda items, rows: _mix_bits(item_hashes[items] + user_hashes[rows]),
            histories.items,
            histories.rows,
        )


@dataclass(frozen=True)
class LogSample:
    keys: Keys  # sorted and distinct
    times: NDArray[np.int64]  # [keys]
    counts: NDArray[np.int64]  # [keys] rows in this log
    lost_counts: NDArray[np.int64]  # [keys] further rows that the logs of earlier updates had
    max_key: int  # The sample holds every key of the log up to this one.
    row_count: int
    has_times: bool
    start: int
    end: int
    peak_row_count: int  # the largest over this log and those of earlier updates
    peak_duration: int
    erasure_time: int = 0  # of the latest erasure that was applied to the log

    @classmethod
    def from_log(cls, hasher: RowHasher) -> Self:
        keys, max_key = np.zeros(0, np.uint64), _MAX_KEY
        times = counts = np.zeros(0, np.int64)
        log, start, end = hasher.log, 0, 0
        pending: list[tuple[Keys, NDArray[np.int64], NDArray[Any]]] = []
        pending_count = row_count = 0
        for chunk_keys, chunk_times in hasher.iterate_keys():
            rows = np.flatnonzero(chunk_keys <= max_key)
            pending.append((chunk_keys[rows], chunk_times[rows], np.ones(len(rows))))
            pending_count, row_count = pending_count + len(rows), row_count + len(chunk_keys)
            if pending_count < MAX_KEY_COUNT and row_count < len(log.items):
                continue  # Each merge sorts the whole sample.
            keys, times, counts = _merge_rows((keys, times, counts), *pending)
            pending, pending_count = [], 0
            if len(keys) > MAX_KEY_COUNT:
                keys, times = keys[:MAX_KEY_COUNT], times[:MAX_KEY_COUNT]
                counts = counts[:MAX_KEY_COUNT]
                max_key = int(keys[-1])
        if log.times is not None:
            order, rank = times.argsort(), int(_START_QUANTILE * (counts.sum() - 1))
            start = int(times[order[counts[order].cumsum().searchsorted(rank, "right")]])
            end = int(log.times.max())
        return cls(
            keys=keys,
            times=times,
            counts=counts,
            lost_counts=np.zeros_like(counts),
            max_key=max_key,
            row_count=len(log.items),
            has_times=log.times is not None,
            start=start,
            end=end,
            peak_row_count=len(log.items),
            peak_duration=end - start,
            erasure_time=max((erasure.time for erasure in log.erasures.values()), default=0),
        )

    @property
    def is_complete(self) -> bool:
        return self.max_key == _MAX_KEY

    def count_rows_in(self, hasher: RowHasher) -> NDArray[np.int64]:
        """Return [keys] the number of rows that each key has in the log of `hasher`."""
        counts = np.zeros(len(self.keys), np.int64)
        for keys, _ in hasher.iterate_keys():
            indices = self._find_keys(keys[keys <= self.max_key])
            np.add.at(counts, indices[indices >= 0], 1)
        # A stored event may have another time, and so key, than the exported copy that replaced it.
        if self.has_times and hasher.log.duplicates:
            counts += self.count_rows_in(RowHasher(hasher.log.duplicates, has_user_ids=True))
        return counts

    def mark_new(self, keys: Keys) -> NDArray[np.bool_]:
        """Return which of `keys` are in the sampled range and beyond this log's count of them."""
        positions = np.flatnonzero(parallel.map_values(lambda chunk: chunk <= self.max_key, keys))
        positions = positions[np.argsort(keys[positions], kind="stable")]
        sorted_keys = keys[positions]
        occurrences = np.arange(len(positions)) - sorted_keys.searchsorted(sorted_keys)
        is_new = allocate_array(len(keys), bool)
        is_new[positions] = occurrences >= np.append(self.counts, 0)[self._find_keys(sorted_keys)]
        return is_new

    def carry_losses(self, previous: LogSample, lost_counts: NDArray[np.int64]) -> Self:
        """Return this sample with `lost_counts`, [keys of `previous`], so that losses add up."""
        is_lost = (lost_counts > 0) & (previous.keys <= self.max_key)
        keys, times, totals = _merge_rows(
            (self.keys, self.times, self.counts),
            (previous.keys[is_lost], previous.times[is_lost], lost_counts[is_lost]),
        )
        counts = np.append(self.counts, 0)[self._find_keys(keys)]
        return replace(
            self,
            keys=keys,
            times=times,
            counts=counts,
            lost_counts=totals - counts,
            peak_row_count=max(self.peak_row_count, previous.peak_row_count),
            peak_duration=max(self.peak_duration, previous.peak_duration),
        )

    def reset_losses(self) -> Self:
        return replace(
            self,
            lost_counts=np.zeros_like(self.counts),
            peak_row_count=self.row_count,
            peak_duration=self.end - self.start,
        )

    def save(self, path: Path) -> None:
        with write_atomically(path) as temporary_path:
            np.savez(temporary_path, **vars(self))  # hashes do not compress

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """Return None if `path` does not exist, as in a run that an earlier version saved."""
        try:
            with np.load(path) as archive:
                arrays = {field.name: archive[field.name] for field in fields(cls)}
        except FileNotFoundError:
            return None
        except (OSError, KeyError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise UserError(f"{path} is damaged: {error}. Restore it, or train again.") from error
        values = {name: array if array.ndim else array.item() for name, array in arrays.items()}
        return cls(**values)

    def _find_keys(self, keys: Keys) -> NDArray[np.int64]:
        """Return the index of each key in `self.keys`, or -1."""
        indices = np.minimum(self.keys.searchsorted(keys), len(self.keys) - 1)
        return np.where(self.keys[indices] == keys, indices, -1)


def _merge_rows(
    *tables: tuple[Keys, NDArray[np.int64], NDArray[Any]],
) -> tuple[Keys, NDArray[np.int64], NDArray[np.int64]]:
    """Return the distinct keys of (keys, times, counts) tables, with times and summed counts."""
    keys, times, counts = map(np.concatenate, zip(*tables, strict=True))
    distinct_keys, groups = np.unique(keys, return_inverse=True)
    distinct_times = np.empty(len(distinct_keys), np.int64)
    distinct_times[groups] = times
    return distinct_keys, distinct_times, np.bincount(groups, counts).astype(np.int64)


def _hash_ids(ids: Sequence[str]) -> Keys:
    checksums = (zlib.crc32(text.encode(errors="replace")) for text in normalize_ids(ids))
    return _mix_bits(np.fromiter(checksums, np.uint64, len(ids)))


def _mix_bits(values: Keys) -> Keys:
    """Apply SplitMix64's finalizer. Saved samples depend on it, so it must not change."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)
