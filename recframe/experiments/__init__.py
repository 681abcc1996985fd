"""Sweeps and hyperparameter searches, and the executors that run their jobs."""
