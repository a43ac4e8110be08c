_target_: ebm.nets.MLP
width: null
depth: null
members: null # energies that are trained side by side and averaged
