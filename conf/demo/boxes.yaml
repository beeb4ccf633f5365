# @package _global_
scale: 8
patch: 64
steps: 100
# So short a run can't profit from strong augmentation.
augment: {stain: 0.1, blur: 0.0}
