defaults:
  - /_format@_here_
  - _self_

_target_: ebm.data.tables.table
path: null
val_path: null # used whole; by default a tenth of the rows
test_path: null # likewise
target: null # a column, or [a,b]: model it given the others
exclude: []
group: null # rows that share this column's value stay in one split
types: {} # data.types.COLUMN=continuous, rounded, integer or categorical
seed: ${seed}
