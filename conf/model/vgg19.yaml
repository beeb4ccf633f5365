# @package _global_
model:
  name: vgg19
  task: classification
  network:
    _target_: lobule.networks.tile_classifier.TileClassifier
    encoder: vgg19.tv_in1k
    weights: hub       # or a file, or random
    frozen: 7          # convolutions that stay as pretrained: the first 7 of 16
    smallest: 32       # smaller patches are enlarged to this side
    dropout: 0.2
    options: {}        # for timm.create_model
labels: areas
patch: 48
largest_tile: 3.0
batch_size: 32
lr: 0.0001
augment: {rotation: 0.0, scale: 0.0, distortion: 0.0}  # so that a tile stays inside its outline
