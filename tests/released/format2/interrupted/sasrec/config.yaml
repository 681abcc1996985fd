model:
  plugin: sasrec
  popularity: null
  trend: null
  repeat: null
  trend_days: null
  repeat_days: null
  repeat_recency: null
  repeat_kinds: {}
  dim: 4
  layers: 1
  heads: 2
  window: 6
  dropout: 0.5
  tie: 0.3
  shortcut: 0.5
  temperature: 0.11
  negatives: 512
  lr: 0.002
  item_lr: 0.12
  epochs: 4
  decay_epochs: null
  batch: 2048
data:
  plugin: events
  ordered: null
  ties: together
  repeats: recommend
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
  plugin: time
  refit: true
  seed: 0
  users: null
  period: 7d
  test_from: null
  test: 1
  valid: 1
  back: 0
seed: 0
output: interrupted/sasrec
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
