# nanoGPT's GPU budget on Tiny Shakespeare: 10.65M parameters, 5,000 steps of 64 x 256. It overfits, hence the dropout.
extends: shakespeare_cpu.yaml
model:
  width: 384
  layers: 6
  heads: 6
  ffn: 1024
  context: 256
  dropout: 0.2
train:
  steps: 5000
  batch_size: 64
optimizer:
  name: adamw
  lr: 2e-3
eval:
  every: 250
