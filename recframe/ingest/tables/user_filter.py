"""A filter that is pushed down into the scan of a table, to read a few of its users fast.

Users are hashed into buckets, and a bucket is read whole or not at all. Besides the buckets of the
requested users, 1% of the buckets are read as a sample: the time unit, event types and lists are
inferred from a column's values, and one history may have too few.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from recframe.ingest.cells import is_list
from recframe.ingest.config import EventsConfig
from recframe.ingest.tables.engine import build_normalized_id_sql, quote_literal, translate_errors
from recframe.ingest.tables.table import RoleColumns, Table
from recframe.ingest.tables.times import Times, build_order_sql

_BUCKET_COUNT = 1 << 16
_SAMPLE_BUCKET_COUNT = _BUCKET_COUNT // 100
_MIN_ROW_COUNT, _MIN_USER_COUNT = 10_000, 100  # with a smaller sample, the whole table is read
_MAX_REQUESTED_USER_COUNT = 20_000  # more would select a large share of the buckets
_WHITESPACE = r"[\pZ\pC]*"


@dataclass
class UserFilter:
    """The users to read and, after `read_table`, whether their rows could be read in isolation."""

    users: Sequence[str]
    include_latest: bool = False  # also read the users with the latest times, to find the end time
    is_applied: bool = False  # False if all rows were read
    needs_all_rows: bool = False  # whether the omitted rows could change how the others are read
    _complete_from: int | None = None  # no omitted event is later than this time
    _cutoffs: dict[str, float] = field(default_factory=dict)  # the same, by `Times.order_sql`

    def stage_rows(
        self, table: Table, columns: RoleColumns, config: EventsConfig, stage: Callable[[str], None]
    ) -> bool:
        """Call `stage` with the filter's condition. Return False if all rows must be staged."""
        # "Ann Total" is a subtotal if any other row has the user "Ann".
        may_be_total = any(user.lower().endswith("total") for user in self.users)
        if len(self.users) <= _MAX_REQUESTED_USER_COUNT and not may_be_total:
            stage(self._build_condition(table, columns, config))
            user_count = len(table.fetch_column(columns["user"]).texts)
            self.is_applied = len(table.kept) >= _MIN_ROW_COUNT and user_count >= _MIN_USER_COUNT
        return self.is_applied

    def inspect_items(self, cells: Sequence[str], config: EventsConfig) -> None:
        """Record whether lists are mixed with plain ids: then `[7]` depends on all other cells."""
        self.needs_all_rows |= not config.item_sep and len(set(map(is_list, cells))) > 1

    def inspect_times(self, table: Table, times: Times) -> None:
        """Record whether `times` are ranks among all rows, and how late an omitted one may be."""
        self.needs_all_rows |= times.order_sql is None
        if times.order_sql in self._cutoffs:
            is_late = table.fetch_mask(f"{times.order_sql} >= '{self._cutoffs[times.order_sql]}'")
            if is_late.any():
                self._complete_from = int(times.values[is_late].min())

    def is_conclusive(self, end: int | None) -> bool:
        """Return whether all rows would give the same events and, if needed, the end time `end`."""
        has_end = end is not None and self._complete_from is not None and end >= self._complete_from
        return not self.needs_all_rows and (has_end or not self.include_latest)

    def _build_condition(self, table: Table, columns: RoleColumns, config: EventsConfig) -> str:
        """Build SQL for whether a row is read. Unlike a join, it preserves the row order."""
        bucket = _build_bucket_sql(table.sql[columns["user"]])
        is_selected = np.arange(_BUCKET_COUNT) < _SAMPLE_BUCKET_COUNT
        ids = f"unnest([{', '.join(map(quote_literal, self.users))}]::VARCHAR[]) AS requested(id)"
        with translate_errors("A user's id"):
            buckets = table.engine.fetch_array(f"SELECT {_build_bucket_sql('id')} FROM {ids}")
        is_selected[buckets] = True
        if self.include_latest and "time" in columns:
            is_selected[self._find_latest_buckets(table, bucket, columns["time"], config)] = True
        bits = "".join("1" if bit else "0" for bit in is_selected.tolist())
        return f"get_bit('{bits}'::BIT, {bucket}) = 1"

    def _find_latest_buckets(
        self, table: Table, bucket: str, column: int, config: EventsConfig
    ) -> list[int]:
        """Return the buckets with the latest rows, for each candidate format of the times."""
        orders, sql = build_order_sql(table, column, config), table.sql[column]
        maxima = ", ".join(f"max({order})" for order in orders)
        typed = f", {sql}_typed AS v{column}" if table.get_type(column) else ""
        source = f"(SELECT {bucket} AS bucket, {sql} AS c{column}{typed} FROM {table.source})"
        rows = replace(table, source=source).run_query(f"bucket, {maxima}", "GROUP BY bucket")
        buckets = []
        for index, order in enumerate(orders, 1):
            ranked = sorted((row[index], row[0]) for row in rows if row[index] is not None)
            if latest := ranked[-_SAMPLE_BUCKET_COUNT:]:
                buckets += [latest_bucket for _, latest_bucket in latest]
                self._cutoffs[order] = latest[0][0]
        return buckets


def _build_bucket_sql(user: str) -> str:
    """Build SQL for the bucket of `user`, which is the same for every spelling of the id."""
    trimmed = f"regexp_replace({user}, '^{_WHITESPACE}|{_WHITESPACE}$', '', 'g')"
    # This test is much faster than normalising.
    is_plain = f"regexp_full_match({user}, '[!-*,\\-/-~]*') AND NOT starts_with({user}, '0E-')"
    normalized = f"if({is_plain}, {user}, {build_normalized_id_sql(trimmed)})"
    return f"(hash({normalized}) % {_BUCKET_COUNT})::INTEGER"
