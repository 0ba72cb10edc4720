# Which is the better model at equal file size? Each side gets its own shape and learning rate.
base: shakespeare_cpu
settings:
  model.tie_head: true
  model.sub_norms: false
  train.steps: 1000
  train.batch_size: 32
  train.statistics_every: 0
  optimizer.lr: 0.024  # While the shape is tuned.
  eval.every: 0
  run.sample_tokens: 0
arms:
  ternary: {train.float_steps: 200, train.ramp_steps: 600}
  float, rounded to 4 bits:  # Only the last step, whose learning rate is almost 0, sees the rounding.
    {model: {quantizer: four_bit, per_channel: true, activation_bits: null}, train: {float_steps: 999, ramp_steps: 0}}
  float, 16 bits: {model.weights: float, train.float_steps: 0, train.ramp_steps: 0}
tune:
  optimizer.lr: [0.012, 0.024, 0.048]
sizes:
  20 kB:
    arms:
      ternary:
        tune:
          shape:
            depth 1: {model: {layers: 1, width: 64, heads: 2, ffn: 150}}
            depth 2: {model: {layers: 2, width: 48, heads: 1, ffn: 120}}
      float, rounded to 4 bits:
        tune:
          shape:
            depth 1: {model: {layers: 1, width: 48, heads: 1, ffn: 110}}
            depth 2: {model: {layers: 2, width: 32, heads: 1, ffn: 102}}
      float, 16 bits:
        tune:
          shape:
            depth 1: {model: {layers: 1, width: 24, heads: 1, ffn: 84}}
            depth 2: {model: {layers: 2, width: 16, heads: 1, ffn: 70}}
  50 kB:
    arms:
      ternary:
        tune:
          shape:
            depth 1: {model: {layers: 1, width: 104, heads: 2, ffn: 320}}
            depth 2: {model: {layers: 2, width: 80, heads: 2, ffn: 216}}
            depth 4: {model: {layers: 4, width: 56, heads: 1, ffn: 172}}
            experts: {model: {layers: 2, width: 64, heads: 2, ffn: 82, experts: 4}}
      float, rounded to 4 bits:
        tune:
          shape:
            depth 1: {model: {layers: 1, width: 80, heads: 2, ffn: 204}}
            depth 2: {model: {layers: 2, width: 56, heads: 1, ffn: 160}}
            depth 4: {model: {layers: 4, width: 40, heads: 1, ffn: 114}}
      float, 16 bits:
        tune:
          shape:
            depth 1: {model: {layers: 1, width: 40, heads: 1, ffn: 132}}
            depth 2: {model: {layers: 2, width: 32, heads: 1, ffn: 74}}
            depth 4: {model: {layers: 4, width: 24, heads: 1, ffn: 48}}
  125 kB:
    arms:
      ternary:
        tune:
          shape:
            depth 2: {model: {layers: 2, width: 136, heads: 2, ffn: 338}}
            depth 4: {model: {layers: 4, width: 96, heads: 2, ffn: 256}}
      float, rounded to 4 bits:
        tune:
          shape:
            depth 2: {model: {layers: 2, width: 96, heads: 2, ffn: 244}}
            depth 4: {model: {layers: 4, width: 64, heads: 2, ffn: 200}}
      float, 16 bits:
        tune:
          shape:
            depth 2: {model: {layers: 2, width: 48, heads: 1, ffn: 140}}
            depth 4: {model: {layers: 4, width: 32, heads: 1, ffn: 112}}
