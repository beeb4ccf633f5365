# @package _global_
# Micro-Net, the baseline of Narayanan et al. 2021, trained as their IM-Net: 456 million weights, for a GPU.
defaults:
  - narayanan_imnet

model:
  name: micronet
  network: {inception: false}
