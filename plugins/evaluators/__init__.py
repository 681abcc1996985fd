"""Evaluators measure a model; `evaluators=[<file name>]` selects them."""
