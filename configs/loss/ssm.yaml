_target_: ebm.losses.SlicedScoreMatching
projections: 1
kind: rademacher # or gaussian, sphere
variance_reduced: true
