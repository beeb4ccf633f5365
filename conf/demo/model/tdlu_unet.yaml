# @package _global_
data: {manifest: data/demo/tdlu.csv}
# The demo's capillaries are only 8 µm wide, and a short run must still find them.
scale: 1
steps: 400
optimizer: muon
lr: 0.01
model: {network: {width: 8}}
