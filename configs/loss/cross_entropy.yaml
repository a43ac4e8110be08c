_target_: ebm.losses.CrossEntropy
