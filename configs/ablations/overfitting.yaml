# shakespeare_gpu at a tenth of its parameters, text and batch. A step covers as much of an epoch, so it overfits alike.
base: shakespeare_gpu
settings:
  model.width: 128
  model.heads: 2
  model.ffn: 288
  train.batch_size: 6
  data.max_tokens: 120000
  data.validation_fraction: 0.17
seeds: [0]
compare: best
arms:
  long: {train.steps: 5000, optimizer.weight_decay: 0.1, eval.patience: 3}
  short: {train.steps: 1250, optimizer.weight_decay: 0.1}
  short_decayed: {train.steps: 1250, optimizer.weight_decay: 0.6}
  medium_decayed: {train.steps: 2000, optimizer.weight_decay: 1.2}
