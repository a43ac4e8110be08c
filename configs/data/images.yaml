_target_: ebm.data.images.folder
path: null # a folder, with any depth of subfolders
test_path: null # used whole; by default a tenth of the images
size: null # a side, or [height,width]; by default the usual size, up to 64 pixels
colour: null
bits: null # that 16-bit files use, such as 12; by default the fewest that hold every pixel
conditional: false # model each image given the name of its subfolder
seed: ${seed}
