# @package _global_
data: {manifest: data/demo/tissue.csv}
steps: 150
