model:
  plugin: item2vec
  popularity: null
  trend: null
  repeat: null
  trend_days: null
  repeat_days: null
  repeat_recency: null
  repeat_kinds: {}
  dim: 4
  pairs: null
  window: 5
  backward: 0.3
  contexts: 16
  loss: sgns
  shift: true
  negatives: 20
  shared: null
  exponent: 0.5
  subsample: 0.0
  lr: 0.2
  epochs: 4
  decay_epochs: null
  batch: null
  recency: null
data:
  plugin: events
  ordered: null
  ties: together
  repeats: drop
  target: null
  min_user_events: 0
  min_item_events: 0
  check: true
  item_file: /srv/shop/items.csv
  item_sheet: null
  name: null
  category: null
  features: null
  new_items: true
  path: /srv/shop/orders.csv
  sheet: null
  sep: null
  item_sep: null
  quoted: null
  encoding: utf-8
  missing:
  - NA
  - N/A
  - '#N/A'
  - NaN
  - 'null'
  - None
  - <NA>
  - \N
  - (not set)
  rules: 2
  source:
    name: null
    url: null
    sha256: null
    events: null
    items: null
  user: who
  item: null
  time: null
  event: null
  weight: null
  zones: {}
  time_format: null
  where: units > 0
  header: null
  fill_down: null
split:
  plugin: leave_last_out
  refit: true
  seed: 0
  users: null
  test: 1
  valid: 1
seed: 0
output: interrupted/item2vec
resume: null
link: null
ks:
- 1
- 5
- 10
- 15
- 20
- 25
- 30
evaluators:
- accuracy
evaluator:
  accuracy: {}
baselines:
- poprec
repeat_baselines:
- repeat
time_baselines:
- trending
validation:
  metric: ndcg@10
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
  exchange_every: 16.0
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
  divergence: 3.0
  log_every_n_steps: 10
  enable_progress_bar: true
  enable_checkpointing: true
