checkpoint: null # a run's folder or a .ckpt file
input: null # .csv, .tsv, .parquet, .xlsx, .npy or .npz
out: null # .csv, .tsv, .parquet or .xlsx; by default a CSV beside the input
model: {} # model._target_= names your own network again
