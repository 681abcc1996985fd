# @package _global_
# The paper's 3 layers, 64 dimensions and l2 of 1e-4, trained for long enough to reach its accuracy.
defaults:
  - override /model: lightgcn

model:
  balance: 1
  epochs: 20

validation:
  metric: recall@20
  patience: 20  # the gains come late, as the learning rate falls
