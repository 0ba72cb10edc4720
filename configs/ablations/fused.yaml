# Do the GPU's operations, with their 16-bit logits, cost quality? They run on a CPU too.
base: quickstart
settings:
  model.attention: dense
  eval.every: 0
seeds: [0, 1, 2]
arms:
  reference: {model.matmul: fake, train.precision: float32}
  fused: {model.matmul: fused, train.precision: bfloat16}
