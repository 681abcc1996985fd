# @package _global_
# A widely copied TensorFlow recipe. docs/item2vec.md says what still differs.
defaults:
  - override /model: item2vec

model:
  pairs: set
  loss: nce
  dim: 100
  negatives: 50
  contexts: 4
  exponent: 0.75
  subsample: 0
