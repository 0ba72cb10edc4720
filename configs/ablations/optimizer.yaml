# NorMuon against Muon and AdamW.
base: shakespeare_cpu
settings:
  data.max_tokens: 890000  # The held-out text then lies inside the preset's training text.
  eval.every: 0
seeds: [0, 1, 2]
arms:
  preset: {}
  muon: {optimizer.name: muon, optimizer.beta1: 0.9}
  adamw 0.0015: {optimizer.name: adamw, optimizer.beta1: 0.9, optimizer.adamw_lr: null, optimizer.lr: 0.0015}
  adamw 0.003: {optimizer.name: adamw, optimizer.beta1: 0.9, optimizer.adamw_lr: null, optimizer.lr: 0.003}
