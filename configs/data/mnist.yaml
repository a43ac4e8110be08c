_target_: ebm.data.images.public
name: MNIST
root: data # downloaded here if absent
seed: ${seed}
