_target_: ebm.samplers.Flow
steps: 32
corrections: 0 # Metropolis-adjusted Langevin moves at each level
