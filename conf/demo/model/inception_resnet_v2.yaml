# @package _global_
data: {manifest: data/demo/compartments.csv}
scale: 1
patch: 64
largest_tile: 1.0
batch_size: 8
steps: 80
augment: {stain: 0.1, blur: 0.0}
