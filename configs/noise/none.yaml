_target_: ebm.losses.NoNoise
