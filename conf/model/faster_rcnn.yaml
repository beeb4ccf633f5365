# @package _global_
defaults:
  - ssd

model:
  name: faster_rcnn
  network:
    _target_: lobule.networks.faster_rcnn.FasterRCNN
    width: 64
    samples: 32        # proposals learnt from in each patch
