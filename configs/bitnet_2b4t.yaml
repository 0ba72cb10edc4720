# The shape of BitNet b1.58 2B4T, on 100B tokens of FineWeb-Edu. It is sized for a TPU v5e slice of 16 chips or more.
extends: bitnet_135m.yaml
model:
  width: 2560
  layers: 30
  heads: 20
  kv_heads: 5
  ffn: 6912
  context: 4096
  activation: relu2
  rope_base: 500000
  remat: full
tokenizer:
  vocab_size: 128256
data:
  train: hf://datasets/HuggingFaceFW/fineweb-edu/sample/100BT
  validation_fraction: 0.0001
  max_tokens: null
train:
  steps: 95000
  batch_size: 256
  accumulate: 16
optimizer:
  lr: auto
eval:
  every: 1000
mesh:
  fsdp: -1
