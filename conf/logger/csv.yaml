# metrics.csv and hparams.yaml, in RUN/csv/version_N.
csv:
  _target_: pytorch_lightning.loggers.CSVLogger
  name: csv
