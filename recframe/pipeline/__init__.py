"""The steps of `train`, `evaluate` and `update`. Read `train.py` first."""
