# Which is better for its compute, and which for its memory? Every size gets the same tokens.
base: quickstart
settings:
  model.context: 64
  model.layers: 2
  model.heads: 2
  tokenizer.kind: byte
  train.steps: 1000
  train.log_every: 100
  eval.every: 250
  run.sample_tokens: 0
seeds: [0, 1]
arms:
  ternary: {}
  float: {model.weights: float}
sizes:
  width 32: {model.width: 32, model.ffn: 96}
  width 48: {model.width: 48, model.ffn: 144}
  width 64: {model.width: 64, model.ffn: 192}
  width 96: {model.width: 96, model.ffn: 288}
  width 128: {model.width: 128, model.ffn: 384}
