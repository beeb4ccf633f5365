# @package _global_
# Cox's proportional hazards model. Give the times as `target`, and `event`.
model:
  name: cox
  task: tabular
  network:
    _target_: lobule.tabular.cox.RidgeCox
    penalty: null      # of the ridge; null chooses it on the training patients
permutations: 99
