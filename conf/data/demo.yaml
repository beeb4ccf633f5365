# @package _global_
# Synthetic slides, drawn on first use. The only preset that shrinks a run, to a few minutes on a laptop.
data: {name: demo, manifest: data/demo/cohort.csv}
scale: 8
patch: 64
steps: 350
lr: 0.005
# So short a run can't profit from strong augmentation.
augment: {stain: 0.1, blur: 0.0}
