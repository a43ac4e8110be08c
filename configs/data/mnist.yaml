_target_: ebm.data.images.public
name: MNIST
root: data # downloaded here if absent
conditional: false # model each image given its label
seed: ${seed}
