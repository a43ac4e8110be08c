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
transform: auto # or fine, warp, whiten, standardize, isotropic, none
anchor: null # blend with mixtures where validation gains; by default, unless trainer.max_steps is set
contrastive: 1.0 # scales the term that aids score matching on a large table or a numeric target
compile: null # by torch.compile; by default, for a run that is long enough to repay it
optim:
  _target_: ebm.training.recipe.Optimization
  lr: null
  weight_decay: null
  batch_size: null
