# @package _global_
defaults:
  - encoder_unet

model: {name: cellnet, task: points, flips: true}
patch: 128
lr: 0.0015
augment: {stain: 0.2, blur: 0.0}
# Cells' classes gain more from every patient than from a chosen checkpoint and threshold.
set_aside: 0.0
