"""Readers turn files into an event log; `data=<file name>` selects one."""
