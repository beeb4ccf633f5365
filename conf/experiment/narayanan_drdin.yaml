# @package _global_
# The cell detector of Narayanan et al. 2021, with their layers.
defaults:
  - override /model: drdin

model:
  network: {width: 16, norm: false}
  mean: [0.0, 0.0, 0.0]
  std: [1.0, 1.0, 1.0]
scale: 0.5
patch: 224
batch_size: 32
passes: 1000
most_steps: null
lr: 0.0001
lr_decay: 1.0
weight_decay: 0.0
