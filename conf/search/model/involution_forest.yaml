# @package search
model:
  network:
    max_features: 0.1 to 1.0
    min_samples_leaf: 1 to 20 log
    class_weight: [null, balanced]
