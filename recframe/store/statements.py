"""The SQL of the request path, for both databases.

A statement takes a whole batch as one JSON array, and returns one row of JSON text. SQLite's driver
releases the GIL for each row, and a busy event loop would then hold it for milliseconds. These
statements bypass SQLAlchemy, whose overhead exceeds the time of a lookup.
"""

from dataclasses import dataclass
from typing import Self

MAX_ROWS_PER_USER = 10_000  # a lookup returns the latest events, and as many impressions

_SQLITE_TERMS = {
    "array": "json_array",
    "collect": "json_group_array",
    "collect_object": "json_group_object",
    "nest": "json",
    "texts": "json_each(?)",
    "rows": "json_each(?)",
    "parameter": "?",
}
_POSTGRESQL_TERMS = {
    "array": "json_build_array",
    "collect": "json_agg",
    "collect_object": "json_object_agg",
    "nest": "",
    "texts": "json_array_elements_text(%s::json)",
    "rows": "json_array_elements(%s::json)",
    "parameter": "%s",
}
_IS_AFTER_ERASURE = """CAST(value ->> 3 AS BIGINT) > coalesce(
    (SELECT time FROM recframe_erasures WHERE user_digest = value ->> 0), -1)"""
_SELECT_ERASURES = "SELECT CAST({collect_object}(user_digest, time) AS TEXT) FROM recframe_erasures"


def _build_lookup(table: str, columns: str) -> str:
    """Build the query for an object that maps each of the given users to their latest rows."""
    return f"""SELECT CAST({{collect_object}}(users.value, {{nest}}((
        SELECT {{collect}}({{array}}(time, sequence, {columns})) FROM (
            SELECT time, sequence, {columns} FROM {table} WHERE user_id = users.value
            ORDER BY time DESC LIMIT {MAX_ROWS_PER_USER}) AS latest
        ))) AS TEXT) FROM {{texts}} AS users"""


@dataclass(frozen=True)
class Statements:
    # A row to insert is a user's digest, and then the columns in this order.
    insert_events: str = f"""INSERT INTO recframe_events
        (user_id, item_id, time, id, request_id, event, weight, quantity)
        SELECT value ->> 1, value ->> 2, CAST(value ->> 3 AS BIGINT), value ->> 4, value ->> 5,
            value ->> 6, CAST(value ->> 7 AS DOUBLE PRECISION),
            CAST(value ->> 8 AS DOUBLE PRECISION)
        FROM {{rows}} WHERE {_IS_AFTER_ERASURE} ON CONFLICT DO NOTHING"""
    insert_impressions: str = f"""INSERT INTO recframe_impressions
        (user_id, item_id, time, id, request_id)
        SELECT value ->> 1, value ->> 2, CAST(value ->> 3 AS BIGINT), value ->> 4, value ->> 5
        FROM {{rows}} WHERE {_IS_AFTER_ERASURE} ON CONFLICT DO NOTHING"""
    select_users: str = f"""SELECT
        ({_build_lookup("recframe_events", "item_id, event, weight, quantity")}),
        ({_SELECT_ERASURES} WHERE user_digest IN (SELECT value FROM {{texts}}))"""
    select_impressions: str = _build_lookup("recframe_impressions", "item_id")
    select_erasures: str = f"{_SELECT_ERASURES} WHERE time > {{parameter}}"
    select_following_users: str = """SELECT CAST({collect}(DISTINCT user_id) AS TEXT) FROM (
        SELECT user_id FROM recframe_events WHERE user_id >= {parameter}
        ORDER BY user_id LIMIT 5000) AS sample"""
    delete_events: str = "DELETE FROM recframe_events WHERE user_id = {parameter}"
    delete_impressions: str = "DELETE FROM recframe_impressions WHERE user_id = {parameter}"
    delete_exposures: str = "DELETE FROM recframe_exposures WHERE user_id = {parameter}"
    insert_erasure: str = """INSERT INTO recframe_erasures (user_digest, time, event_count)
        VALUES ({parameter}, {parameter}, {parameter}) ON CONFLICT (user_digest) DO UPDATE SET
        time = CASE WHEN excluded.time > recframe_erasures.time
            THEN excluded.time ELSE recframe_erasures.time END,
        event_count = recframe_erasures.event_count + excluded.event_count"""
    select_oldest_impression: str = "SELECT min(time) FROM recframe_impressions"
    expire_impressions: str = """DELETE FROM recframe_impressions WHERE sequence IN (
        SELECT sequence FROM recframe_impressions WHERE time < {parameter} LIMIT {parameter})"""

    @classmethod
    def for_dialect(cls, is_sqlite: bool) -> Self:
        terms = _SQLITE_TERMS if is_sqlite else _POSTGRESQL_TERMS
        return cls(**{name: text.format(**terms) for name, text in vars(cls()).items()})
