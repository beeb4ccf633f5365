# @package _global_
# Tiles with and without invasive carcinoma (Cruz-Roa et al. 2014), after `lobule import source=idc path=DIR`.
data: {name: idc, manifest: data/idc/cohort.csv}
classes: {0: other, 1: invasive}
