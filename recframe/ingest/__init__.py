"""Reading files and frames into a `Log` of events and a table of items."""
