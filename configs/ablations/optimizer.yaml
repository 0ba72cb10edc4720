# Muon against AdamW.
base: shakespeare_cpu
settings:
  data.max_tokens: 890000  # The held-out text then lies inside the preset's training text.
  eval.every: 0
seeds: [0, 1, 2]
arms:
  preset: {}
  adamw 0.003: {optimizer.name: adamw, optimizer.adamw_lr: null, optimizer.lr: 0.003}
  adamw 0.008: {optimizer.name: adamw, optimizer.adamw_lr: null, optimizer.lr: 0.008}
