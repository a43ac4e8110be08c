# @package _global_
defaults:
  - override /data: mnist
  - override /model: conv
  - override /loss: dsm
