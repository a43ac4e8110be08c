_target_: ebm.data.toys.toy
name: separated
rows: 10000
seed: ${seed}
