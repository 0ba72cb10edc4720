# The tuned twins on the real validation text, and a float model that is as large as the packed ternary one.
base: shakespeare_cpu
settings:
  eval.every: 0
seeds: [0, 1, 2]
arms:
  float: {model.weights: float}
  ternary: {}
  small float: {model.weights: float, model.width: 48, model.heads: 2, model.ffn: 128}
