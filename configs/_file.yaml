checkpoint: null # a run's folder or a .ckpt file
input: null # .csv, .tsv, .parquet, .xlsx, .npy or .npz; or a folder of images
out: null # .csv, .tsv, .parquet or .xlsx, or a new folder for images; by default beside the input
model: {} # model._target_= names your own network again
