_target_: ebm.data.toys.toy
name: spirals
rows: 10000
seed: ${seed}
