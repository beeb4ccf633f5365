# @package _global_
# The nucleus network of Li et al. 2019, with its layers and optimiser, classifying every pixel at 20x.
defaults:
  - override /model: nuclei_cnn

model:
  network: {width: 32, norm: false, stride: 1}
scale: 0.5
# The length of the tutorial whose network they used. Each of its patches taught one pixel, and these teach all theirs.
patch: 64
batch_size: 128
steps: 600000
optimizer: adagrad
lr: 0.001
lr_decay: 1.0
weight_decay: 0.004
# The authors draw as many pixels from a thin ring around the nuclei as from inside them.
loss: {dice: 0.0, boundary: edges}
augment: {rotation: 0.0, scale: 0.0, distortion: 0.0, stain: 0.0, blur: 0.0, noise: 0.0}
