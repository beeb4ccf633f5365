# Choices for `dvc repro` in this folder. A section takes any setting of its command; null keeps the default.
# As it stands, it runs on the synthetic demo. For your own cohort, see docs/studies.md.

# DVC reruns when anything in this folder changes, so your manifests, tables, images and annotations go in it.
inputs: inputs

# For every stage that has the setting.
common:
  splits: null # one table of patient_id and fold for all your manifests
  folds: null
  mpp: null

# Without IHC, make these [] and inputs, and the analysis's `ihc` and `aligned` null.
with_ihc: [ihc]
analysis_reads: results/ihc_predictions

tissue:
  model: tissue_unet
  cohort: null # slides with their tissue outlined
  classes: null
  unmarked: null

ducts:
  model: imnet
  cohort: null # slides with their ducts outlined
  classes: null
  unmarked: null

cells:
  model: drdin
  cohort: null # slides with a dot on each cell
  classes: null
  unmarked: null

classes:
  model: sccnn
  cohort: null # the same, with each dot's class
  classes: null
  unmarked: null

predictions:
  run: [results/tissue, results/ducts, results/cells, results/classes]
  cohort: null # every slide of the study
  models: one # so that patients with and without annotations are treated alike

ihc_cells:
  model: cellnet
  cohort: null # IHC sections with a dot and class for each cell
  classes: null
  unmarked: null
  data.manifest: data/demo/ihc.csv # used only while `cohort` is null

ihc_predictions:
  run: [results/ihc_cells]
  cohort: ../../data/demo/ihc.csv
  models: one # so that patients with and without annotations are treated alike

analysis:
  analysis: ecology
  cohort: results/predictions/cohort.csv
  patients: ../../data/demo/patients.csv
  group: label
  covariates: [age, grade] # for the multivariable model, beside the lymphocyte share
  ihc: results/ihc_predictions/cohort.csv
  aligned: true # only if your IHC sections are registered to their H&E slides: see docs/studies.md
  ck5: ../../data/demo/ck5.csv
