# @package _global_
# MONAI's DynUNet, the network of nnU-Net (Isensee et al. 2021).
model:
  name: dynunet
  network:
    _target_: monai.networks.nets.DynUNet
    filters: [16, 32, 64, 128, 256]
    kernel_size: [3, 3, 3, 3, 3]
    strides: [1, 2, 2, 2, 2]
    upsample_kernel_size: [2, 2, 2, 2]
    norm_name: batch   # with MONAI's instance norm, a pixel's class would depend on where the window lies
    res_block: false
    deep_supervision: false
optimizer: muon
lr: 0.01
