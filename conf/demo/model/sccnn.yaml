# @package _global_
data: {manifest: data/demo/cells.csv}
scale: 0.5
patch: 64
batch_size: 32
steps: 200
