_target_: ebm.losses.NoiseLadder
sigma_min: null
sigma_max: 5.0
knee: 0.5
level_weight: 5.0
