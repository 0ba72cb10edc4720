# Is the derived learning rate as good as a sweep's best? Each grid holds the rule's value.
base: scaled
settings:
  model.context: 128
  tokenizer.sample_bytes: 3000000
  data.validation_fraction: 0.015
  train.steps: 600
  train.batch_size: 16
  eval.every: 0
  run.sample_tokens: 0
tune_seeds: [0]
seeds: [1]
arms:
  depth 1: {model.layers: 1, tune: {optimizer.lr: [0.007, 0.014, 0.028, 0.037, 0.056]}}
  depth 2: {model.layers: 2, tune: {optimizer.lr: [0.007, 0.014, 0.026, 0.028, 0.056]}}
  depth 3: {model.layers: 3, tune: {optimizer.lr: [0.007, 0.014, 0.021, 0.028, 0.042]}}
  depth 4: {model.layers: 4, tune: {optimizer.lr: [0.009, 0.018, 0.036]}}
  depth 5: {model.layers: 5, tune: {optimizer.lr: [0.008, 0.016, 0.032]}}
