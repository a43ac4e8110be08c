defaults:
  - _self_
  - sampler: ladder

checkpoint: null # a run's folder or a .ckpt file
n: 1000
out: null # .csv, .tsv, .parquet, .xlsx or .npy; by default samples.csv beside the checkpoint
seed: null # by default, different samples each time
given: {} # given.COLUMN=VALUE holds a column fixed
model: {} # model._target_= names your own network again
