_target_: null # rejection or else ladder for a table, gibbs for a binary one, flow for images
