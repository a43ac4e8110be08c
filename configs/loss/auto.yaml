_target_: null # dsm on a ladder of noise, ssm otherwise, ratio for a binary table
