_target_: ebm.losses.ExactScoreMatching
