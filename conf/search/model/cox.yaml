# @package search
model:
  network:
    penalty: 0.1 to 10000 log
