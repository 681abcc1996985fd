"""Hydra configuration: the defaults list and presets."""
