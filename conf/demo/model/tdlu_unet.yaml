# @package _global_
data: {manifest: data/demo/tdlu.csv}
# The demo's capillaries are few and 8 µm wide. A short run needs this scale, and more weight on Dice, to find them.
scale: 1
loss: {dice: 3.0}
steps: 500
optimizer: muon
lr: 0.01
model: {network: {width: 8}}
