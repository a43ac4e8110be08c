_target_: ebm.samplers.Markov
steps: 50
kernel:
  _target_: ebm.samplers.HMC
  leapfrog_steps: 8
  target_acceptance: 0.75
