# @package _global_
# IM-Net as published (Narayanan et al. 2021): 500 million weights, for a GPU.
defaults:
  - override /model: imnet

model:
  network: {width: 64, published: true}
  mean: [0.0, 0.0, 0.0]
  std: [1.0, 1.0, 1.0]
  standardise: true
scale: 0.5
patch: 512
batch_size: 1
optimizer: adamw
# Ten epochs, as in the authors' code, so that each tenth of the run is one.
passes: 10
most_steps: null
# The paper's first rate, and the code's decay. The paper's tenfold fall in each epoch would stop learning after two.
lr: 0.0001
lr_decay: 0.99
weight_decay: 0.0
threshold: 0.2
loss: {dice: 0.0, boundary_weight: 10.0}
augment: {stain: 0.0, noise: 0.0}
