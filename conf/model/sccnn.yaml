# @package _global_
model:
  name: sccnn
  task: classification
  network:
    _target_: lobule.networks.sccnn.SCCNN
    width: 16
    norm: true
    dropout: 0.2
    neighbourhood: 1   # prediction averages the crops shifted by up to this many pixels
labels: points
scale: 0.5
patch: 64
batch_size: 64
lr: 0.002
