# How the rate falls, and how the weights turn ternary.
base: shakespeare_cpu
settings:
  data.max_tokens: 890000  # The held-out text then lies inside the preset's training text.
  eval.every: 0
seeds: [0, 1, 2]
arms:
  preset: {}
  two stages: {optimizer.schedule: two_stage}
  no ramp: {train.float_steps: 0, train.ramp_steps: 0}
