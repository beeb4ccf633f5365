# @package _global_
# The tile classifier of Mittal et al. 2019: tiles of 48 to 256 px, resized to 48, and the last 12 layers trained.
defaults:
  - override /model: vgg19

model:
  network: {frozen: 7, dropout: 0.2}
patch: 48
largest_tile: 5.33
batch_size: 32
lr: 1.0e-7
lr_decay: 1.0
weight_decay: 0.0
