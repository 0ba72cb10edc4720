# Does the int8 backward pass cost quality? This preset has no ramp, so it acts on every step.
base: quickstart
settings:
  eval.every: 0
seeds: [0, 1, 2, 3, 4, 5, 6, 7]
arms:
  float: {model.backward: float}
  int8: {model.backward: int8}
