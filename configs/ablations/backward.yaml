# Does the int8 backward pass cost quality? Ternary from the first step, so that it acts on all of them.
base: shakespeare_cpu
settings: {data.max_tokens: 890000, eval.every: 0, train.float_steps: 0, train.ramp_steps: 0}
seeds: [0, 1, 2]
arms:
  float: {model.backward: float}
  int8: {model.backward: int8}
