# @package _global_
# A detection baseline of Narayanan et al. 2021. They give only a range of rates; the encoder is their Faster R-CNN's.
defaults:
  - override /model: ssd

model:
  network: {encoder: resnet101.tv_in1k}
optimizer: sgd
momentum: 0.9
lr: 0.001
weight_decay: 0.0005
