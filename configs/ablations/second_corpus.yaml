# Do the preset's choices hold on other text? This is Python source, by characters, at the same budget.
base: shakespeare_cpu
settings:
  data.train: builtin:python
  data.max_tokens: 1000000
  run.sample_tokens: 0
  eval.every: 0
seeds: [0, 1, 2]
arms:
  preset: {}
  float: {model.weights: float}
  muon and absmean: {optimizer.name: muon, optimizer.beta1: 0.9, model.quantizer: absmean}
