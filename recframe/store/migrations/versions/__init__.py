"""One script for each revision of the schema. A released script never changes."""
