# @package _global_
# The cell classifier of Narayanan et al. 2021, with their layers and nine shifted crops.
defaults:
  - override /model: sccnn

model:
  network: {width: 32, norm: false, dropout: 0.5, neighbourhood: 1}
  mean: [0.0, 0.0, 0.0]
  std: [1.0, 1.0, 1.0]
batch_size: 100
# The authors' 300 epochs. A pass draws one patch for every two cells.
passes: 600
most_steps: null
optimizer: adagrad
lr: 0.001
lr_decay: 1.0
weight_decay: 0.0
