# Eight experts beside a dense model of the same active size, and a rotation with 8-bit and 4-bit activations.
base: shakespeare_cpu
settings:
  data.max_tokens: 890000  # The held-out text then lies inside the preset's training text.
  model.ffn: 384
  train.steps: 1000
  train.float_steps: 200
  train.ramp_steps: 600
  eval.every: 0
seeds: [0, 1, 2]
arms:
  dense: {}
  ternary experts: {model.experts: 8, model.ffn: 192}
  float experts: {model.experts: 8, model.ffn: 192, model.float_projections: [gate, up, down]}
  rotated: {model.rotation: 128}
  4 bits: {model.activation_bits: 4}
  4 bits rotated: {model.activation_bits: 4, model.rotation: 128}
