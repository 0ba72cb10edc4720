# Converts SmolLM2-135M to ternary, then trains it on with the float model as teacher. It needs the extras hf and parquet.
model:
  init_from: HuggingFaceTB/SmolLM2-135M
  weights: ternary
  scale_group: 64
  context: 1024
data:
  train: hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT
  validation_fraction: 0.001
  max_tokens: 1400000000
train:
  steps: 10000
  batch_size: 128
  accumulate: 16
  convert: true
  ramp_steps: 0
optimizer:
  lr: 1e-3
  weight_decay: 0
distill:
  teacher: HuggingFaceTB/SmolLM2-135M
eval:
  every: 500
