_target_: ebm.data.toys.toy
name: two_gaussians
rows: 10000
seed: ${seed}
