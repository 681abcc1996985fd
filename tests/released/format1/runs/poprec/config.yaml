model:
  plugin: poprec
data:
  plugin: events
  ordered: null
  ties: together
  repeats: drop
  min_user_events: 0
  min_item_events: 0
  path: /srv/shop/orders.csv
  sep: null
  encoding: utf-8
  source:
    name: null
    url: null
    sha256: null
    events: null
    items: null
  user: null
  item: null
  time: null
  name: null
  category: null
  item_file: null
  time_format: null
  where: null
  header: null
  quoted: true
split:
  plugin: leave_last_out
  refit: true
  seed: 0
  users: null
  test: 1
  valid: 1
seed: 0
output: runs/poprec
resume: null
ks:
- 5
- 10
evaluators:
- accuracy
evaluator:
  accuracy: {}
baselines:
- poprec
repeat_baselines:
- repeat
validation:
  users: null
  patience: 5
probes:
  items: []
  count: 16
  pool: 500
  k: 8
  every: 1
trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32-true
  max_epochs: null
  min_epochs: 0
  max_steps: -1
  max_time: null
  limit_train_batches: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  detect_anomaly: false
  sync_batchnorm: false
  profiler: null
  log_every_n_steps: 10
  enable_progress_bar: true
  enable_checkpointing: true
