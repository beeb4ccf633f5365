# @package _global_
# Nuclei of triple-negative breast cancer (Naylor et al. 2019), after `lobule import source=tnbc path=DIR`.
data: {name: tnbc, manifest: data/tnbc/cohort.csv}
classes: {foreground: nucleus}
scale: 0.5
