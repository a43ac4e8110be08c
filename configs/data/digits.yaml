_target_: ebm.data.images.digits
conditional: false # model each image given its label
seed: ${seed}
