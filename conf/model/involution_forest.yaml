# @package _global_
# de Bel et al. 2022: scikit-learn's defaults but for the number of trees. `analysis=involution` fits this too.
model:
  name: involution_forest
  task: tabular
  network:
    _target_: sklearn.ensemble.RandomForestClassifier
    n_estimators: 500
target: level
