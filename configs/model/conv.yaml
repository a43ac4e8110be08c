_target_: ebm.nets.Conv
widths: null # channels at each level, such as [32, 64, 64, 96]
blocks: null # residual blocks at each level
dense: null # units of the layer that sees the whole image
patch: null # the stride of the first layer
