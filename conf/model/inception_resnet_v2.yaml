# @package _global_
model:
  name: inception_resnet_v2
  task: classification
  network:
    _target_: lobule.networks.tile_classifier.TileClassifier
    encoder: inception_resnet_v2.tf_in1k
    weights: hub       # or a file, or random
    frozen: 82         # convolutions that stay as pretrained: the stem and one stage of three
    smallest: 75       # smaller patches are enlarged to this side
    dropout: 0.2
    options: {}        # for timm.create_model
labels: areas
patch: 80
largest_tile: 3.0
batch_size: 32
lr: 0.0005
augment: {rotation: 0.0, scale: 0.0, distortion: 0.0}  # so that a tile stays inside its outline
