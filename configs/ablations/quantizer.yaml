# Scales, and the width of activations.
base: shakespeare_cpu
settings:
  data.max_tokens: 890000  # The held-out text then lies inside the preset's training text.
  eval.every: 0
seeds: [0, 1, 2]
arms:
  preset: {}
  median: {model.quantizer: median}
  per channel: {model.per_channel: true}
  4-bit activations: {model.activation_bits: 4}
