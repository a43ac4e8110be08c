_target_: null # ladder for a table, gibbs for a binary one, flow for images
