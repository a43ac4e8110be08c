defaults:
  - _file
  - _format@data
  - _self_

coverage: 0.9 # of the intervals
mask: null # for images: one picture or a folder of them, white where pixels are missing
