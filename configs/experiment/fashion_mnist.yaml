# @package _global_
defaults:
  - override /data: fashion_mnist
  - override /model: conv
  - override /loss: dsm
