_target_: ebm.losses.RatioMatching
flips: null # of each row; by default all of them, up to 100 columns
