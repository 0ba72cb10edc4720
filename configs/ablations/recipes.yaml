# Other ways to train the same ternary model. The fading float path replaces the ramp.
base: shakespeare_cpu
settings:
  data.max_tokens: 890000  # The held-out text then lies inside the preset's training text.
  eval.every: 0
seeds: [0, 1, 2]
arms:
  absmean: {model.quantizer: absmean}
  trust mask: {}
  learned scale: {model.quantizer: learned_scale, model.per_channel: true}
  fading float: {model.quantizer: fading_float, train.ramp_steps: 0}
  grid pull: {model.quantizer: grid_pull}
