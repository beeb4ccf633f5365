# Choices for `dvc repro` in this folder. A section takes any setting of its command; null keeps the default.
# As it stands, it runs on the synthetic demo. For your own cohort, see docs/studies/outcome.md.

# DVC reruns when anything in this folder changes, so your manifests, tables and images go in it.
inputs: inputs

# For every stage that has the setting.
common:
  patients: ../../data/demo/patients.csv
  covariates: [age] # clinical variables that the slides should add to, or []
  horizon: 60 # in the unit of `target`
  splits: null # one table of patient_id and fold for all your manifests
  folds: null
  mpp: null

bags:
  cohort: null # every slide of the study; it needs no annotations
  encoder: null # such as uni

risk:
  model: abmil
  cohort: results/bags/cohort.csv
  target: months # the time to the event, or else to the last follow-up
  event: recurrence
  event_value: null # the value that means the event, if that isn't plain

# These are the names of the run's own columns, whatever yours are called.
analysis:
  analysis: survival
  table: results/risk/predictions/out_of_fold.csv
  time: time
  event: event
  group: risk_group
  order: [low, high]
  value: [risk]
