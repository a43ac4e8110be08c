_target_: ebm.data.toys.toy
name: rings
rows: 10000
seed: ${seed}
