# @package _global_
# Li et al. 2019: the best three features, and a small classifier. `auto` chooses within the training patients.
model:
  name: odx_classifier
  task: tabular
  network:
    _target_: lobule.tabular.ranked.RankedClassifier
    ranker: auto       # or correlation, wilcoxon, mrmr_mid, mrmr_miq
    classifier: auto   # or lda, qda, svm
    top: 3
target: risk
permutations: 99
