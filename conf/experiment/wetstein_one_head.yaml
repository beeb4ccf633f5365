# @package _global_
# The baseline of Wetstein et al. 2021, which learns the consensus grade alone.
defaults:
  - wetstein_grader

loss: {agreement: 0.0}
