# @package _global_
# Hyvärinen's estimator, on the rows as they are.
defaults:
  - override /loss: exact
  - override /noise: none

transform: none
