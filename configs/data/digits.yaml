_target_: ebm.data.images.digits
seed: ${seed}
