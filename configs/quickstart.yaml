# A small model on the Python standard library's own text: nothing to download, under three minutes on two cores.
run:
  sample_prompt: "def "
model:
  width: 256
  layers: 2
  heads: 4
  ffn: 512
  context: 128
tokenizer:
  vocab_size: 2048
data:
  train: builtin:python
  validation_fraction: 0.02
train:
  steps: 600
  batch_size: 16
  log_every: 25
optimizer:
  name: muon
  lr: 0.01
  schedule: linear
eval:
  every: 200
