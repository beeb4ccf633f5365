# @package _global_
model:
  name: densenet_grader
  task: grading
  network:
    _target_: lobule.networks.grader.Grader
    encoder: densenet121.tv_in1k
    weights: hub       # or a file, or random
    frozen: 0          # convolutions that stay as pretrained
    dropout: 0.2
    options: {}        # for timm.create_model
labels: areas
margin_um: 90
crops: 10
loss: {agreement: 1.0} # 0 is the baseline with one head
lr: 0.0003
