_target_: null # mlp for a table, conv for images
