# Defaults of check, split, tiles, train and evaluate. Files in model/, data/, demo/ and experiment/ apply on top, in that order.

# Input and output
cohort: null           # the manifest; without it or a `data` preset, the synthetic demo
data: {name: null, manifest: null}
patients: null         # a table of clinical variables
patient_column: null   # its column of patients' ids; null looks for the usual headers
readers: null          # a table of several readers' labels; classification and grading learn their consensus
consensus: median      # or mean: what settles a case with no majority
out: null
name: null             # of the run in MLflow; null is its folder's
overwrite: false       # replace another run in `out`, rather than move it aside

# A patient's outcome, for models of tables and of bags
table: null            # a table of measurements
target: null           # the column to predict, here or in `patients`
event: null            # the column of events, if the target is a time
event_value: null      # its value that means the event; null takes only a coding that is clear
horizon: null          # the time by which an event's probability is given; null suits it to the follow-up
features: null         # the columns of `table` to learn from; null is those that can't give the answer away
covariates: null       # clinical columns that join in, and over which the gain is measured
permutations: 0        # how often a tabular model is refitted to shuffled outcomes, to test it against chance

# What the files mean
labels: null           # classify whole images, areas or points; null is whichever the cohort has
classes: null          # a list of classes or a map from labels; null makes each label a class
unmarked: null         # background or unknown, for whole slides without regions of interest
masks: auto            # or binary, index, colour, instance, inverted, per_class
mpp: null              # microns per pixel of the images that state none
icc: false             # convert colours to sRGB by the slide's profile
predicted_truth: false # score against predictions that nobody has reviewed
check_alignment: true  # refuse masks and outlines that don't sit on anything in their image

# Who is who
check_copies: true     # recognise images that were saved again, resized, flipped or cropped
distinct_ids: false    # true says that ids such as 007 and 7, or P-01 and P01, are different patients
same_patients: null    # whether ids that another cohort or a run also has are the same people; null asks if it matters

# Splits
split_by: kfold        # or site, patient
folds: 3
repeats: 1
splits: null           # your own table of patient_id and fold
test_fraction: 0.0
split_seed: 0
only_fold: null        # train just the fold of this name, as in splits.csv
train_fraction: 1.0    # the share of each fold's training patients to use, for a learning curve
final: false           # also fit one model on all training patients

# Tiles
scale: null            # microns per pixel for the network, or `pixels`; null suits it to the objects
tiles: null            # their folder; null is tiles/ in the study
tile_budget: 64        # most megapixels stored per slide, at `scale`

# Training
model:
  task: segmentation
  mean: []             # of pixels from 0 to 1; [] takes the pretrained weights' own, or else 0.75, 0.62, 0.75
  std: []              # likewise, or else 0.2
  standardise: false   # give each patch zero mean and unit deviation as well
  flips: false         # predict four flipped views and average them
task_options: {}       # the settings of a task of your own
start_from: null       # a run whose weights to start from
seed: 0
steps: null            # per fold; null is `passes` over the reviewed pixels, and at least 700
passes: 25
most_steps: 10000      # the limit on the steps that `passes` gives; null is none
set_aside: 0.15        # of 20 or more training patients, the share that chooses the checkpoint and threshold
patch: null            # pixels; null suits it to the objects
batch_size: 8
optimizer: adamw       # or muon, sgd, adagrad
momentum: 0.9          # of sgd
lr: 0.003
lr_decay: null         # a factor for each tenth of the run; null is a warm-up and a cosine
weight_decay: 0.01
threshold: null        # null chooses it on patients set aside, or takes a preset if there are too few
loss:
  function: {}         # `_target_` and arguments of a loss, such as MONAI's, in place of cross-entropy and Dice
  dice: 1.0            # weight of the Dice term beside cross-entropy
  boundary: gaps       # stress the gaps between close objects, or all `edges`
  boundary_weight: 5.0
  hausdorff: 0.0       # for points, weight of a Hausdorff term beside cross-entropy
  agreement: 1.0       # for grading, weight of the head that learns how many readers agree
augment:
  flips: true          # with quarter turns
  rotation: 45.0       # degrees either way
  scale: 0.2
  distortion: 0.1      # barrel and pincushion
  stain: 0.3
  blur: 1.0            # largest sigma, in the network's pixels
  noise: 0.02
  colour: 0.0          # hue, saturation and contrast, as between scanners; 0.5 is strong
  jpeg: 0.0            # the share of patches that are compressed
border: {of: null, um: 1.5}  # learn a band along this class's outlines as one more class
largest_tile: 3.0      # when classifying areas, the largest random tile, in patches
margin_um: 90.0        # for grading, the surroundings of a lesion's box,
crops: 10              # and how many crops of it vote
tuned_on: []           # fingerprints of the patients that chose these settings; `tune` fills it in
match_um: 3.0          # how near a predicted point must be to a true one
checkpoint_minutes: 1.0  # least time between checkpoints, which are saved at the end of a round
device: auto           # or cpu, cuda
workers: null          # threads that make patches; null is none on a CPU and up to 4 with a GPU
