defaults:
  - _file
  - _format@data
  - _self_

false_alarm_rate: 0.05 # the share of normal rows that is flagged
log_density: true # for images it costs most of the time; false leaves it empty
