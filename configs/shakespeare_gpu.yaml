# nanoGPT's GPU model for Tiny Shakespeare: 10.65M parameters, steps of 64 x 256.
# With nanoGPT's 5,000 steps and dropout of 0.2 it overfits; see docs/quality.md.
extends: shakespeare_cpu.yaml
model:
  width: 384
  layers: 6
  heads: 6
  ffn: 1024
  context: 256
  dropout: 0.35
  tie_head: true
  rope_base: 10000
train:
  steps: 2000
  batch_size: 64
  float_steps: 0
  ramp_steps: 0
optimizer:
  lr: 0.01
  adamw_lr: null
  weight_decay: 0.1
eval:
  every: 250
