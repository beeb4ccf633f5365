# @package _global_
data: {manifest: data/demo/nuclei.csv}
scale: 0.5
steps: 200
