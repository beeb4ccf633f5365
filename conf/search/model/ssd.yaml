# @package search
model:
  network:
    overlap: 0.1 to 0.6
