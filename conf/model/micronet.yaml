# @package _global_
defaults:
  - imnet

model:
  name: micronet
  network: {inception: false}
