# What `lobule tune` searches for every network. Files in task/ and model/ apply on top, in that order.
# A range is `A to B`, `A to B log`, `within 10x` of the default, a list of choices, or null for not searched.
lr: within 10x
weight_decay: 0.0001 to 0.3 log
augment:
  scale: 0 to 0.4
  stain: 0 to 0.5
  blur: 0 to 2
