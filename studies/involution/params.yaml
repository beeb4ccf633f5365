# Choices for `dvc repro` in this folder. A section takes any setting of its command; null keeps the default.
# As it stands, it runs on the synthetic demo. For your own cohort, see docs/studies.md.

# DVC reruns when anything in this folder changes, so your manifests, tables, images and annotations go in it.
inputs: inputs

# For every stage that has the setting.
common:
  splits: null # one table of patient_id and fold for all your manifests
  folds: null
  mpp: null

# Without readers' levels, make this [].
with_levels: [levels]

tissues:
  model: tdlu_unet
  cohort: null # slides with the six tissue classes outlined
  classes: null
  unmarked: null

predictions:
  run: [results/tissues]
  cohort: null # every slide of the study
  models: one # so that patients with and without annotations are treated alike

analysis:
  analysis: involution
  cohort: results/predictions/cohort.csv
  patients: ../../data/demo/patients.csv
  regions: ../../data/demo/lobules.csv # null finds the lobules instead
  readers: ../../data/demo/lobule_readers.csv

forest:
  model: involution_forest
  table: results/analysis/lobules.csv
  cohort: results/predictions/cohort.csv
