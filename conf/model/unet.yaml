# @package _global_
model:
  name: unet
  network:
    _target_: lobule.networks.unet.UNet
    width: 16
optimizer: muon
lr: 0.01
