_target_: ebm.losses.FixedNoise
sigma: null # chosen on validation rows
