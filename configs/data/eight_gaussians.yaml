_target_: ebm.data.toys.toy
name: eight_gaussians
rows: 10000
seed: ${seed}
