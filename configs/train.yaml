defaults:
  - _self_
  - data: spirals
  - model: auto
  - loss: auto
  - noise: auto
  - trainer: default
  - experiment: null

# Throughout, null means that the value follows from the data.
seed: 0
out: null # the run's folder; by default a new one under runs/
resume: null # a run's folder, to continue it
transform: auto # or fine, warp, whiten, standardize, none
anchor: null # blend with mixtures where validation gains; by default, unless trainer.max_steps is set
contrastive: 1.0 # with a numeric data.target, the weight of the terms added to score matching
compile: null # by torch.compile; by default, for a run that is long enough to repay it
optim:
  _target_: ebm.training.recipe.Optimization
  lr: 0.004
  weight_decay: null
  batch_size: null
