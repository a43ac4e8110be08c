_target_: ebm.data.toys.toy
name: gaussian
rows: 10000
seed: ${seed}
