"""Splitters select the held-out events. `split=<file name>` selects one."""
