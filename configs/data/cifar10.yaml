_target_: ebm.data.images.public
name: CIFAR10
root: data # downloaded here if absent
conditional: false # model each image given its label
seed: ${seed}
