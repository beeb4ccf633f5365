# @package _global_
# The planted times to recurrence are target=months event=recurrence.
target: group
