# A few minutes of smollm2_ternary on a CPU, from plain rounding, with and without a ramp and its teacher.
base: smollm2_ternary
settings:
  data.train: builtin:python
  data.max_tokens: 200000
  data.validation_fraction: 0.01
  model.context: 128
  model.scale_group: null
  train.convert: false
  train.steps: 40
  train.batch_size: 2
  train.accumulate: 1
  train.ramp_steps: 20
  train.statistics_every: 0
  train.log_every: 1
  eval.every: 10
  run.sample_tokens: 0
seeds: [0]
arms:
  plain: {train.ramp_steps: 0, distill.teacher: null}
  ramp: {distill.teacher: null}
  teacher: {train.ramp_steps: 0}
  ramp and teacher: {}
