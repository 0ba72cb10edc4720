# SmolLM2-135M's shape, on 2.6B tokens of FineWeb-Edu. It needs the extras hf and parquet.
model:
  width: 576
  layers: 30
  heads: 9
  kv_heads: 3
  ffn: 1536
  context: 1024
  quantizer: trust_mask
tokenizer:
  vocab_size: 49152
  sample_bytes: 200000000
data:
  train: hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT
  validation_fraction: 0.001
  max_tokens: 2700000000
train:
  steps: 10000
  batch_size: 256
  float_steps: auto
  ramp_steps: auto
  accumulate: 16
optimizer:
  name: normuon
  lr: auto
  adamw_lr: auto
  weight_decay: auto
  schedule: linear
eval:
  every: 500
