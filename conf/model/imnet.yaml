# @package _global_
model:
  name: imnet
  network:
    _target_: lobule.networks.imnet.IMNet
    width: 8
    published: false
    inception: true
optimizer: muon
lr: 0.01
