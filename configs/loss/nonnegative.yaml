_target_: ebm.losses.NonNegativeScoreMatching
weight: capped # or square, box
cap: 1.0 # in units of each column's root mean square
low: 0.0 # the edges, in the data's units: one number, or one for each modelled column
high: .inf
