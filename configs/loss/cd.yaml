_target_: ebm.losses.ContrastiveDivergence
steps: 2 # MALA steps of the chains for each training step
