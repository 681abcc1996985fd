"""Alembic's scripts. `store.database.upgrade_schema` runs them."""
