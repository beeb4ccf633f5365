# @package _global_
defaults:
  - encoder_unet

model: {name: cellnet, task: points}
patch: 128
