# @package _global_
data: {manifest: data/demo/grades.csv, readers: data/demo/grade_readers.csv}
scale: 1
patch: 64
margin_um: 0
batch_size: 16
steps: 100
