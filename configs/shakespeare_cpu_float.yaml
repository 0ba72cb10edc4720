# The float twin of shakespeare_cpu. It got the same search, and the same settings won.
extends: shakespeare_cpu.yaml
model:
  weights: float
train:
  float_steps: 0
  ramp_steps: 0
