# @package _global_
# Synthetic slides, drawn on first use. The only preset that shortens training.
data: {name: demo, manifest: data/demo/cohort.csv}
steps: 200
patch: 96
