# @package _global_
# A detection baseline of Narayanan et al. 2021, over ResNet-101. They give only a range of rates; the rest is ours.
defaults:
  - override /model: faster_rcnn

model:
  network: {encoder: resnet101.tv_in1k, width: 256, samples: 128}
optimizer: sgd
momentum: 0.9
lr: 0.001
weight_decay: 0.0005
