# @package _global_
model:
  name: nuclei_cnn
  network:
    _target_: lobule.networks.nuclei_cnn.NucleiCNN
    width: 16
    norm: true
    stride: 2          # 1 classifies every pixel; 2 and 4 interpolate between
