"""Create the tables of events, impressions, erasures and experiments."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Integer, Text, text

revision = "1"
down_revision = None


def upgrade() -> None:
    sequence_type = BigInteger().with_variant(Integer, "sqlite")
    op.create_table(
        "recframe_events",
        Column("sequence", sequence_type, primary_key=True),
        Column("user_id", Text, nullable=False),
        Column("item_id", Text, nullable=False),
        Column("event", Text),
        Column("time", BigInteger, nullable=False),
        Column("weight", Double),
        Column("quantity", Double),
        Column("id", Text),
        Column("request_id", Text),
    )
    op.create_table(
        "recframe_impressions",
        Column("sequence", sequence_type, primary_key=True),
        Column("user_id", Text, nullable=False),
        Column("item_id", Text, nullable=False),
        Column("time", BigInteger, nullable=False),
        Column("id", Text),
        Column("request_id", Text),
    )
    has_id = text("id IS NOT NULL")
    for table in ("recframe_events", "recframe_impressions"):
        op.create_index(
            f"{table}_id", table, ["id"], unique=True, sqlite_where=has_id, postgresql_where=has_id
        )
    columns = ["user_id", "time", "sequence", "event", "item_id", "weight", "quantity"]
    op.create_index("recframe_events_user", "recframe_events", columns)
    op.create_index("recframe_impressions_user", "recframe_impressions", ["user_id", "time"])
    op.create_index("recframe_impressions_time", "recframe_impressions", ["time"])
    op.create_table(
        "recframe_erasures",
        Column("user_digest", Text, primary_key=True),
        Column("time", BigInteger, nullable=False),
        Column("event_count", BigInteger, nullable=False),
    )
    op.create_index("recframe_erasures_time", "recframe_erasures", ["time"])
    op.create_table(
        "recframe_experiments",
        Column("id", Text, primary_key=True),
        Column("definition", Text, nullable=False),
    )
    op.create_table(
        "recframe_exposures",
        Column("user_id", Text, primary_key=True),
        Column("experiment", Text, primary_key=True),
        Column("variant", Text, nullable=False),
        Column("time", BigInteger, nullable=False),
    )
