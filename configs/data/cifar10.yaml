_target_: ebm.data.images.public
name: CIFAR10
root: data # downloaded here if absent
seed: ${seed}
