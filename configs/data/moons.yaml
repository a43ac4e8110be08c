_target_: ebm.data.toys.toy
name: moons
rows: 10000
seed: ${seed}
