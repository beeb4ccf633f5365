# @package _global_
# The grader of Wetstein et al. 2021: ten crops of 512 px at 10x, and a second head for the readers' agreement.
defaults:
  - override /model: densenet_grader

model:
  network: {frozen: 0, dropout: 0.5}
scale: 0.88
patch: 512
margin_um: 90
crops: 10
batch_size: 6
optimizer: sgd
momentum: 0.95
lr: 0.0001
lr_decay: 1.0
weight_decay: 0.0
loss: {agreement: 1.0}
