_target_: ebm.data.images.public
name: FashionMNIST
root: data # downloaded here if absent
seed: ${seed}
