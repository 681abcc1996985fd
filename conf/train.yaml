defaults:
  - run_config  # seed, output, ks, evaluators, probes, trainer: see RunConfig
  - launcher_config@launcher  # under -m: see LauncherConfig
  - model: item2vec
  - data: demo
  - split: leave_last_out
  - trainer: null
  - logger: tensorboard
  - callbacks: null
  - launcher: local
  - _self_
  - experiment: null

baselines: [poprec]
repeat_baselines: [repeat]
time_baselines: [trending]
