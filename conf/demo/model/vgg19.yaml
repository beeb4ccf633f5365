# @package _global_
data: {manifest: data/demo/compartments.csv}
scale: 1.5
patch: 32
largest_tile: 1.0
batch_size: 16
steps: 100
augment: {stain: 0.1, blur: 0.0}
