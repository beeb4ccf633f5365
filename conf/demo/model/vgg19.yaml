# @package _global_
data: {manifest: data/demo/compartments.csv}
scale: 1
patch: 48
largest_tile: 1.5
batch_size: 16
steps: 60
