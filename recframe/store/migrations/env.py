"""Alembic's entry point: run the scripts in the transaction that `upgrade_schema` has opened."""

from alembic import context

if __name__ != "recframe.store.migrations.env":  # Alembic loads this file under another name
    context.configure(**context.config.attributes)
    context.run_migrations()
