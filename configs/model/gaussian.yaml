_target_: ebm.nets.Gaussian
