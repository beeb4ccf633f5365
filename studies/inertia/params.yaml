# Choices for `dvc repro` in this folder. A section takes any setting of its command; null keeps the default.
# As it stands, it runs on the synthetic demo. For your own cohort, see docs/studies.md.

# DVC reruns when anything in this folder changes, so your manifests, tables, images and annotations go in it.
inputs: inputs

# For every stage that has the setting.
common:
  splits: null # one table of patient_id and fold for all your manifests
  folds: null
  mpp: null

compartments:
  model: resnet50
  cohort: null # images with epithelium, stroma and other tissue outlined
  classes: null
  unmarked: null

predictions:
  run: [results/compartments]
  cohort: null # every slide of the study
  models: one # so that patients with and without annotations are treated alike

analysis:
  analysis: inertia
  cohort: results/predictions/cohort.csv
  patients: ../../data/demo/patients.csv
  group: label
  positive: [adjacent]
