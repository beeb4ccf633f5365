# Choices for `dvc repro` in this folder. A section takes any setting of its command; null keeps the default.
# As it stands, it runs on the synthetic demo. For your own cohort, see docs/studies.md.

# DVC reruns when anything in this folder changes, so your manifests, tables, images and annotations go in it.
inputs: inputs

# For every stage that has the setting.
common:
  splits: null # one table of patient_id and fold for all your manifests
  folds: null
  mpp: null

# Without Oncotype DX scores, make this [] and the analysis's `score` null and its `covariates` [].
with_scores: [scores]

ducts:
  model: micronet
  cohort: null # slides with their ducts outlined
  classes: null
  unmarked: null

nuclei:
  model: nuclei_cnn
  cohort: null # images with their nuclei outlined
  classes: null
  unmarked: null

predictions:
  run: [results/ducts, results/nuclei]
  cohort: null # every slide of the study
  models: one # so that patients with and without annotations are treated alike

analysis:
  analysis: morphometry
  cohort: results/predictions/cohort.csv
  patients: ../../data/demo/patients.csv
  score: score
  covariates: [age, grade] # clinical variables to test against the risk groups
  second_cohort: null

classifier:
  model: odx_classifier
  table: results/analysis/patients.csv
  cohort: results/predictions/cohort.csv
