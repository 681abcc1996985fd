defaults:
  - evaluate_config  # run, output, ks, evaluators: see EvaluateConfig
  - logger: null
  - _self_
