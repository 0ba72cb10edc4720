# nanoGPT's CPU budget on Tiny Shakespeare: characters, 0.8M parameters, 2,000 steps of 12 x 64, the last 10% held out.
run:
  sample_prompt: "ROMEO:\n"
  sample_tokens: 300
model:
  width: 128
  layers: 4
  heads: 4
  ffn: 336
  context: 64
  tie_head: false
  rope_base: 300
  quantizer: trust_mask
tokenizer:
  kind: char
data:
  train: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
  validation_fraction: 0.1
  holdout: tail
train:
  steps: 2000
  batch_size: 12
  log_every: 100
  float_steps: 400
  ramp_steps: 1200
optimizer:
  name: normuon
  beta1: 0.85
  lr: 0.008
  adamw_lr: 0.04
  weight_decay: 0.03
  schedule: linear
  final_lr_fraction: 0
eval:
  every: 500
