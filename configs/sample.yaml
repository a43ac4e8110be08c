defaults:
  - _self_
  - sampler: auto

checkpoint: null # a run's folder or a .ckpt file
n: 1000
out: null # .csv, .tsv, .parquet, .xlsx or .npy; for images a .png grid or a folder
seed: null # by default, different samples each time
gaps: false # leave cells empty as the data do
given: {} # given.COLUMN=VALUE holds a column fixed; given.label=NAME chooses an image's label
guidance: null # the weight of that label: 1 is the model's own p(x | label); by default 1.5
model: {} # model._target_= names your own network again
