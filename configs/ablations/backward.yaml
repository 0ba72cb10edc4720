# Does the int8 backward pass cost quality? Without the ramp it acts on every step.
base: shakespeare_cpu
settings:
  data.max_tokens: 890000  # The held-out text then lies inside the preset's training text.
  train.float_steps: 0
  train.ramp_steps: 0
  eval.every: 0
seeds: [0, 1, 2]
arms:
  float: {model.backward: float}
  int8: {model.backward: int8}
