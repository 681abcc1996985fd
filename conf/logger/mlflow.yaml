# Takes the arguments of Lightning's MLFlowLogger.
mlflow:
  _target_: recframe.training.trackers.MLflowLogger
  experiment_name: recframe
  tracking_uri: ${oc.env:MLFLOW_TRACKING_URI,sqlite:///mlflow.db}
