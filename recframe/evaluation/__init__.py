"""Metrics, and running a stage's evaluators."""
