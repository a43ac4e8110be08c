_target_: ebm.losses.NoiseContrastive
generator: logistic # or kl, hellinger
ratio: 2 # noise rows for each data row
