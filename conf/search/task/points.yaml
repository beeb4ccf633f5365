# @package search
loss:
  hausdorff: 0 to 1
