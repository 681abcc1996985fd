# Curves, probes, results and item vectors, in RUN/tensorboard.
tensorboard:
  _target_: recframe.artifacts.tensorboard.TensorBoardWriter
