# @package _global_
model:
  name: drdin
  task: points
  network:
    _target_: lobule.networks.drdin.DRDIN
    width: 16
    norm: true
loss: {hausdorff: 0.5}
