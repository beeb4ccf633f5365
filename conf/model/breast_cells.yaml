# @package _global_
# The network of the pretrained breast_cells, with settings for fine-tuning it. pretrained/build.py trains it.
model:
  name: breast_cells
  task: points
  flips: true
  network:
    _target_: lobule.networks.ensemble.Ensemble
    members:
      convnext:
        _target_: lobule.networks.encoder_unet.EncoderUNet
        encoder: convnext_atto.d2_in1k
        weights: hub
        detail: true
        options: {out_indices: [0, 1, 2]}
      resnet:
        _target_: lobule.networks.encoder_unet.EncoderUNet
        encoder: resnet18.a1_in1k
        weights: hub
        options: {out_indices: [0, 1, 2, 3]}
scale: 0.5
patch: 192
optimizer: muon
lr: 0.002
set_aside: 0.0
threshold: 0.21
augment: {scale: 0.25, stain: 0.5, colour: 0.5, blur: 0.8, jpeg: 0.25}
