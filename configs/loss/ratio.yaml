_target_: ebm.losses.RatioMatching
flips: null # of each row; by default all of them, up to 100 columns
contrast: 1.0 # the weight of the terms that compare distant rows; 0 gives the textbook loss
