"""From a command line to a checked plan, before any data is read."""
