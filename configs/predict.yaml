defaults:
  - _file
  - _format@data
  - _self_

coverage: 0.9 # of the intervals
