"""The database of `recframe serve --store`: SQLite or PostgreSQL. It needs the extra `serve`.

Training reads it through `ingest.event_store`, without this package.
"""
