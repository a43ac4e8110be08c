# @package _global_
# Sized for one GPU.
defaults:
  - override /data: cifar10
  - override /model: conv
  - override /loss: dsm

model:
  widths: [128, 256, 256]
  blocks: [4, 4, 4, 2]
  dense: 512
  patch: 1
optim:
  lr: 0.0005
  batch_size: 128
trainer:
  max_steps: 50000
