_target_: ebm.samplers.Gibbs
sweeps: 2 # proposals for each column
informed: true # choose the bit to flip by the energy's gradient
