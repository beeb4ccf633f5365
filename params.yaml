# Choices for `dvc repro`. Defaults are in conf/: null keeps one, and any other setting can be added.
models: [imnet]

# The folder that holds the manifest, images and annotations. DVC reruns when anything in it changes.
inputs: data/demo
# The synthetic demo is drawn into data/demo. With your own cohort, make this [].
generate: [demo]

common:
  cohort: null # your manifest, inside `inputs`; null is the demo
  data: null
split:
  folds: null
  test_fraction: null
tiles:
  classes: null
  unmarked: null
  scale: null
train:
  steps: null
  lr: null
  seed: null
