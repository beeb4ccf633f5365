# @package _global_
# A patient's outcome from their bags, by gated attention (Ilse et al. 2018).
model:
  name: abmil
  task: outcome
  network:
    _target_: lobule.networks.bags.ABMIL
    width: 64
    dropout: 0.25
task_options:
  bag_size: 256        # the most patches that a training step draws from a patient
  ensemble_size: 5     # networks per fold, each validated on its own share of the training patients
batch_size: 32         # patients
passes: 20
lr: 0.002
weight_decay: 3.0      # strong, since a cohort has far fewer patients than the network has weights
