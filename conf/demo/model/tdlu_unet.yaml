# @package _global_
data: {manifest: data/demo/tdlu.csv}
scale: 2
steps: 350
model: {network: {width: 8}}
