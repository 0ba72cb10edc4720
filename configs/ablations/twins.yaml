# Ternary against float, with the same rates tried for each.
base: shakespeare_cpu
settings:
  data.max_tokens: 890000  # The held-out text then lies inside the preset's training text.
  eval.every: 0
seeds: [0, 1, 2]
arms:
  preset: {}
  ternary 0.008: {optimizer.lr: 0.008}
  ternary 0.03: {optimizer.lr: 0.03}
  float 0.008: {model.weights: float, optimizer.lr: 0.008}
  float 0.015: {model.weights: float}
  float 0.03: {model.weights: float, optimizer.lr: 0.03}
