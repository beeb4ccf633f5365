# @package search
# The size of nuclei is part of the grade.
augment:
  scale: 0 to 0.2
