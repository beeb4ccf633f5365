# @package _global_
model:
  name: ssd
  task: boxes
  network:
    _target_: lobule.networks.ssd.SSD
    encoder: resnet18.a1_in1k
    weights: hub       # or a file, or random
    # Sides in pixels, for each of the encoder's last three levels. They span the objects at the scale chosen for you.
    anchors: [[12, 17, 24], [34, 48, 68], [96, 136, 192]]
    overlap: 0.3       # of two boxes with a higher IoU, the weaker is dropped
    options: {}        # for timm.create_model
lr: 0.001
# An annotation that is itself a box would grow when turned. Quarter turns remain.
augment: {rotation: 0.0}
