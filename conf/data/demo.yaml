# @package _global_
# Synthetic slides, drawn on first use. The only preset that shrinks a run: see ../demo for each task.
data: {name: demo, manifest: data/demo/cohort.csv}
