# @package _global_
# The cell detector that did best on validation patients. It takes under an hour on two cores: fold 0 and the final model.
defaults:
  - override /model: null
  - override /data: brca_m2c

model:
  name: cell_ensemble
  task: points
  flips: true
  network:
    _target_: lobule.networks.ensemble.Ensemble
    members:
      efficientnet:
        _target_: lobule.networks.encoder_unet.EncoderUNet
        encoder: efficientnet_b0.ra_in1k
        weights: hub
      convnext:
        _target_: lobule.networks.encoder_unet.EncoderUNet
        encoder: convnext_tiny.fb_in1k
        weights: hub
        detail: true
        options: {out_indices: [0, 1, 2]}
folds: 5
only_fold: "0"
final: true
set_aside: 0.0
threshold: 0.21
patch: 128
batch_size: 16
steps: 1500
optimizer: muon
lr: 0.003
augment: {stain: 0.2, blur: 0.0}
