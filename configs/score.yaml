defaults:
  - _file
  - _format@data
  - _self_

false_alarm_rate: 0.05 # the share of normal rows that is flagged
