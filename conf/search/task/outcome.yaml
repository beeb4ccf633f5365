# @package search
lr: within 10x
weight_decay: 0.01 to 10 log
model:
  network:
    width: [32, 64, 128, 256]
    dropout: 0 to 0.5
