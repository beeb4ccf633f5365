# @package _global_
model:
  name: resnet50
  task: classification
  network:
    _target_: lobule.networks.tile_classifier.TileClassifier
    encoder: resnet50.a1_in1k
    weights: hub       # or a file, or random
    frozen: 24         # convolutions that stay as pretrained: the stem and two stages of four
    smallest: 32       # smaller patches are enlarged to this side
    dropout: 0.2
    options: {}        # for timm.create_model
labels: areas
patch: 64
largest_tile: 3.0
batch_size: 32
lr: 0.001
augment: {rotation: 0.0, scale: 0.0, distortion: 0.0}  # so that a tile stays inside its outline
