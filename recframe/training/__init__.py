"""Fitting one model. Read `job.py`, then `loop.py`. Closed-form models never import Lightning."""
