# @package _global_
# The network of the pretrained breast_nuclei, with settings for fine-tuning it. pretrained/build.py trains it.
model:
  name: breast_nuclei
  flips: true
  network:
    _target_: lobule.networks.encoder_unet.EncoderUNet
    encoder: convnext_atto.d2_in1k
    weights: hub
    detail: true
    options: {out_indices: [0, 1, 2]}
scale: 0.5
patch: 128
optimizer: muon
lr: 0.002
augment: {scale: 0.25, stain: 0.5, colour: 0.5, blur: 0.8, jpeg: 0.25}
