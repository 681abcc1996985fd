# @package _global_
# The jobs of a sweep as a SLURM array. Ask for resources as in hydra.launcher.partition=gpu.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    max_num_timeout: 20  # a job that runs out of time is requeued, and continues from its checkpoint
