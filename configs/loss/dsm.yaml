_target_: ebm.losses.DenoisingScoreMatching
sigma: 0.1 # used only with noise=none
