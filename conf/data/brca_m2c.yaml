# @package _global_
# Cells of TCGA breast cancers (Abousamra et al. 2021), after `lobule import source=brca_m2c path=DIR`.
data: {name: brca_m2c, manifest: data/brca_m2c/cohort.csv}
classes: [lymphocyte, epithelial, stromal]
scale: 0.5
