defaults:
  - update_config  # run, data, output, link, gate: see UpdateConfig
  - logger: tensorboard
  - callbacks: null
  - _self_
