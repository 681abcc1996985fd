# Logs the memory and the load of the training device.
device_stats:
  _target_: pytorch_lightning.callbacks.DeviceStatsMonitor
