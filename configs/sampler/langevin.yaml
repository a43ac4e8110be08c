_target_: ebm.samplers.Markov
steps: 200
kernel:
  _target_: ebm.samplers.Langevin
  target_acceptance: 0.99
