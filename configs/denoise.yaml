defaults:
  - _file
  - _format@data
  - _self_

sigma: null # the standard deviation of the noise, in the units of the data; or sigma.COLUMN=SIZE
