# A stand-in for shakespeare_gpu that a CPU can train. Like it, `long` is at its best a quarter of the way through.
# The preset takes 2.5 steps for each of these, so divide a weight decay by 2.5 for the same effect there.
base: shakespeare_gpu
settings:
  model.width: 128
  model.heads: 2
  model.ffn: 288
  train.batch_size: 6
  data.max_tokens: 30000
  data.validation_fraction: 0.3
  eval.every: 100
  eval.patience: 3
seeds: [0]
compare: best
arms:
  long: {train.steps: 2000, optimizer.weight_decay: 0.25, model.dropout: 0.2}
  shortest: {train.steps: 500, optimizer.weight_decay: 0.25, model.dropout: 0.2}
  short: {train.steps: 800, optimizer.weight_decay: 0.25, model.dropout: 0.2}
  more decay: {train.steps: 800, optimizer.weight_decay: 1.25, model.dropout: 0.2}
  more dropout: {train.steps: 800, optimizer.weight_decay: 0.25, model.dropout: 0.35}
  long with decay: {train.steps: 2000, optimizer.weight_decay: 1.25, model.dropout: 0.2, eval.patience: null}
  some decay: {train.steps: 1000, optimizer.weight_decay: 0.6, model.dropout: 0.2}
