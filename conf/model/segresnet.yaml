# @package _global_
# MONAI's SegResNet (Myronenko 2018). Any other 2D network of monai.networks.nets is named in the same way.
model:
  name: segresnet
  network:
    _target_: monai.networks.nets.SegResNet
    init_filters: 16
    blocks_down: [1, 2, 2, 4]
    blocks_up: [1, 1, 1]
    norm: batch        # with MONAI's group norm, a pixel's class would depend on where the window lies
optimizer: muon
lr: 0.01
