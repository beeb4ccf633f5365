# @package _global_
# Tissue microarray cores with colour masks (Beck et al. 2011), after `lobule import source=nki path=DIR`.
data: {name: nki, manifest: data/nki/cohort.csv}
# One mask also has blue, whose meaning isn't known.
classes: {red: epithelium, green: stroma, grey: other, black: ignore, blue: ignore}
