# @package _global_
# The U-Net baseline of Narayanan et al. 2021, at the original U-Net's width.
defaults:
  - override /model: unet

model:
  network: {width: 64}
scale: 0.5
patch: 512
batch_size: 1
optimizer: sgd
momentum: 0.99
lr: 0.001
lr_decay: 1.0
weight_decay: 0.0
loss: {dice: 0.0, boundary_weight: 10.0}
