# @package _global_
# A patient's outcome from their bags, by transformer layers and then attention.
model:
  name: transformer
  task: outcome
  network:
    _target_: lobule.networks.bags.BagTransformer
    width: 64
    dropout: 0.25
    layers: 1
    heads: 4
    summaries: 8       # learnt tokens through which the patches see each other
task_options:
  bag_size: 256        # the most patches that a training step draws from a patient
  ensemble_size: 5     # networks per fold, each validated on its own share of the training patients
batch_size: 32         # patients
passes: 20
lr: 0.002
weight_decay: 3.0      # strong, since a cohort has far fewer patients than the network has weights
