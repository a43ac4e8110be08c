checkpoint: null # a run's folder or a .ckpt file
out: null # a folder; by default the run's own
model: {} # model._target_= names your own network again
data: # where the files are now, if they have moved
  path: null
  val_path: null
  test_path: null
  root: null
