# @package _global_
# The tissue network of Narayanan et al. 2021, at 1.25x.
defaults:
  - override /model: tissue_unet

model:
  network: {width: 16, published: true}
  standardise: true
scale: 8
patch: 512
passes: 50
most_steps: null
lr: 0.001
lr_decay: 1.0
weight_decay: 0.0
threshold: 0.47
loss: {dice: 0.0, boundary_weight: 0.0}
