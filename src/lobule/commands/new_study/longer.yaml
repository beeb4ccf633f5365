# @package _global_
# `python train.py experiment=longer`. An experiment holds only what differs from the defaults.
# Files in this study's conf/ win over those of the same name that come with Lobule.
steps: 5000
