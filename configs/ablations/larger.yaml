# Is the gap to float the same for a model four times as large? It gets the same steps, and text that it can't memorize.
base: shakespeare_cpu
settings:
  model.width: 256
  model.heads: 8
  model.ffn: 672
  data.train: builtin:python
  data.max_tokens: 4000000
  data.validation_fraction: 0.03
  run.sample_tokens: 0
  eval.every: 0
seeds: [0, 1, 2]
arms:
  preset: {}
  float: {model.weights: float}
