_target_: null # ssm for a table, ratio for a binary one, dsm for images
