# @package _global_
model:
  name: tissue_unet
  network:
    _target_: lobule.networks.tissue_unet.TissueUNet
    width: 8
    published: false
scale: 8
