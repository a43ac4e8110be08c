_target_: null # independent draws or else ladder for a table, gibbs for a binary one, flow for images
