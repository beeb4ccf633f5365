# Choices for `dvc repro` in this folder. A section takes any setting of its command; null keeps the default.
# As it stands, it runs on the synthetic demo. For your own cohort, see docs/studies.md.

# DVC reruns when anything in this folder changes, so your manifests, tables, images and annotations go in it.
inputs: inputs

# For every stage that has the setting.
common:
  splits: null # one table of patient_id and fold for all your manifests
  folds: null
  mpp: null

grader:
  model: densenet_grader
  cohort: null # slides with their lesions outlined
  classes: null
  unmarked: null
  readers: null # the observers' grades

analysis:
  analysis: grading
  cohort: ../../data/demo/grades.csv
  patients: ../../data/demo/patients.csv
  readers: ../../data/demo/grade_readers.csv
  predictions: results/grader/predictions/cohort.csv
  order: [1, 2, 3]
