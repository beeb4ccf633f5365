# @package search
loss:
  dice: 0 to 2
  boundary_weight: 0 to 10
