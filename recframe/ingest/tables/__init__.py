"""Event tables. DuckDB reads the bytes; this package decides what the columns mean."""
