# Takes the arguments of Lightning's WandbLogger, such as offline and entity.
wandb:
  _target_: recframe.training.trackers.WandbLogger
  project: recframe
