"""The data model: logs, entity tables, histories and splits. It knows no file format."""
