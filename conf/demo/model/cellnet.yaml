# @package _global_
model: {flips: false}
steps: 250
