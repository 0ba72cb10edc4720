# One dial: set model.layers, and each `auto` follows. docs/planning.md has the rules.
model:
  layers: 2
  width: auto
  heads: auto
  ffn: auto
  context: auto
  tie_head: false
  sub_norms: false
  quantizer: trust_mask
tokenizer:
  vocab_size: auto
data:
  train: builtin:python
  validation_fraction: 0.02
train:
  steps: auto
  batch_size: auto
  float_steps: auto
  ramp_steps: auto
  log_every: auto
optimizer:
  name: normuon
  beta1: 0.85
  lr: auto
  adamw_lr: auto
  weight_decay: auto
  schedule: linear
  final_lr_fraction: 0
eval:
  every: auto
