# @package _global_
scale: 8
patch: 64
steps: 350
lr: 0.005
# Beside patches this small, Muon's own arithmetic would be much of a step.
optimizer: adamw
# So short a run can't profit from strong augmentation.
augment: {stain: 0.1, blur: 0.0}
