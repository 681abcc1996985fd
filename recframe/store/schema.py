"""The store's tables at the latest revision. A change needs a script in `migrations/versions/`.

A time is an integer of nanoseconds since 1970. An id has been through `normalize_id`.
"""

from sqlalchemy import BigInteger, Column, Double, Index, Integer, MetaData, Table, Text

metadata = MetaData()

_SEQUENCE = BigInteger().with_variant(Integer, "sqlite")  # there, only INTEGER is the row id

events = Table(
    "recframe_events",
    metadata,
    Column("sequence", _SEQUENCE, primary_key=True),  # orders the events of one time
    Column("user_id", Text, nullable=False),
    Column("item_id", Text, nullable=False),
    Column("event", Text),  # NULL: the type that the model predicts
    Column("time", BigInteger, nullable=False),
    Column("weight", Double),
    Column("quantity", Double),
    Column("id", Text),
    Column("request_id", Text),
    # It covers a lookup and an experiment's report, so neither reads rows all over the table.
    Index(
        "recframe_events_user",
        "user_id",
        "time",
        "sequence",
        "event",
        "item_id",
        "weight",
        "quantity",
    ),
)

impressions = Table(
    "recframe_impressions",
    metadata,
    Column("sequence", _SEQUENCE, primary_key=True),
    Column("user_id", Text, nullable=False),
    Column("item_id", Text, nullable=False),
    Column("time", BigInteger, nullable=False),
    Column("id", Text),
    Column("request_id", Text),
    Index("recframe_impressions_user", "user_id", "time"),
    Index("recframe_impressions_time", "time"),
)

for _table in (events, impressions):
    _has_id = _table.c.id.is_not(None)
    Index(
        f"{_table.name}_id",
        _table.c.id,
        unique=True,
        sqlite_where=_has_id,
        postgresql_where=_has_id,
    )

erasures = Table(
    "recframe_erasures",
    metadata,
    Column("user_digest", Text, primary_key=True),  # from `compute_user_digest`
    Column("time", BigInteger, nullable=False),  # the user's events up to this time are hidden
    Column("event_count", BigInteger, nullable=False),  # the rows deleted from `events`
    Index("recframe_erasures_time", "time"),
)

experiments = Table(
    "recframe_experiments",
    metadata,
    Column("id", Text, primary_key=True),
    Column("definition", Text, nullable=False),  # JSON
)

exposures = Table(  # each user's first list in each experiment
    "recframe_exposures",
    metadata,
    Column("user_id", Text, primary_key=True),
    Column("experiment", Text, primary_key=True),
    Column("variant", Text, nullable=False),
    Column("time", BigInteger, nullable=False),
)
