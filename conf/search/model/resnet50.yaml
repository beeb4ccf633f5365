# @package search
model:
  network:
    dropout: 0 to 0.5
