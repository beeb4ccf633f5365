# @package _global_
data: {manifest: data/demo/compartments.csv}
scale: 1
patch: 32
model: {network: {frozen: 0}}
largest_tile: 1.0
batch_size: 32
steps: 250
lr: 0.002
augment: {stain: 0.1, blur: 0.0}
