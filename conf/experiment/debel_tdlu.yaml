# @package _global_
# The U-Net of de Bel et al. 2022. They state the scale, the border and the kinds of augmentation; the rest is ours.
defaults:
  - override /model: tdlu_unet

model:
  network: {width: 32}
scale: 0.495
patch: 512
border: {of: epithelium, um: 1.5}
optimizer: adamw
lr: 0.0001
weight_decay: 0.0
loss: {dice: 0.0, boundary_weight: 0.0}
augment: {scale: 0.0, distortion: 0.0}
