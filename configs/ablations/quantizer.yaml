# Finer scales, and other grids.
base: shakespeare_cpu
settings:
  data.max_tokens: 890000  # The held-out text then lies inside the preset's training text.
  eval.every: 0
seeds: [0, 1, 2]
arms:
  preset: {}
  per channel: {model.per_channel: true}
  binary: {model.quantizer: binary}
  two bits: {model.quantizer: two_bit}
  four bits: {model.quantizer: four_bit}
