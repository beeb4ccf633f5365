# @package _global_
data: {manifest: data/demo/cells.csv}
scale: 1
patch: 64
steps: 150
optimizer: adamw
