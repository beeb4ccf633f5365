# @package _global_
scale: 8
patch: 128
batch_size: 8
steps: 100
