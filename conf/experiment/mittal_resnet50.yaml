# @package _global_
# A network that Mittal et al. 2019 compared VGG19 with, on tiles of 197 px. They state no optimiser for it.
defaults:
  - override /model: resnet50

patch: 192
largest_tile: 1.33
batch_size: 32
lr: 0.001
lr_decay: 1.0
weight_decay: 0.0
