# @package _global_
# Barkan and Koenigstein's settings for shop orders.
defaults:
  - override /model: item2vec

model:
  pairs: set
  shift: false
  dim: 40
  negatives: 15
  exponent: 0.75
  subsample: 1e-3
  epochs: 20
