# @package _global_
defaults:
  - unet

model: {name: tdlu_unet}
# A class of its own along each acinus's outline keeps touching acini apart.
border: {of: epithelium, um: 1.5}
