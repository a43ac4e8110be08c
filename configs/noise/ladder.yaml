_target_: ebm.losses.NoiseLadder
sigma_min: null
sigma_max: null
knee: null
level_weight: null
focus: null
