# Ternary against float, with the same search for each.
base: shakespeare_cpu
settings:
  data.max_tokens: 890000  # The held-out text then lies inside the preset's training text.
  eval.every: 0
seeds: [0]
grid:
  model.weights: [ternary, float]
  optimizer.lr: [0.005, 0.008, 0.012]
