# The tuned twins on the real validation text.
base: shakespeare_cpu
settings:
  eval.every: 0
seeds: [0, 1, 2]
arms:
  float: {model.weights: float}
  ternary: {}
