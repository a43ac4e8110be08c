_target_: null # ladder, unless the loss or the model takes no noise
