# @package search
model:
  network:
    ranker: [correlation, wilcoxon, mrmr_mid, mrmr_miq]
    classifier: [lda, qda, svm]
    top: 1 to 8
