# @package _global_
model:
  name: encoder_unet
  network:
    _target_: lobule.networks.encoder_unet.EncoderUNet
    encoder: efficientnet_b0.ra_in1k
    weights: hub       # or a file, or random
    width: 32
    detail: true       # add the fine levels that the encoder lacks
    frozen: false      # train the decoder alone, on features that are computed once
    options: {}        # for timm.create_model
lr: 0.002
optimizer: muon
