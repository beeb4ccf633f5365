# @package _global_
model:
  name: classifier
  task: classification
  network:
    _target_: lobule.networks.classifier.Classifier
    encoder: resnet18.a1_in1k
    weights: hub       # or a file, or random
    frozen: false      # train the head alone, on features that are computed once
    options: {}        # for timm.create_model
  flips: true
batch_size: 32
lr: 0.001
# Each pixel repeats its image's one label, so a classifier memorises sooner than a segmenter.
passes: 5
