# How a file is written. Whatever is null is worked out from the file.
separator: null
decimal: null
encoding: null
header: null
skip_rows: null
sheet: null # of a workbook, or the array of an NPZ file
missing: [] # more spellings of an empty cell
day_first: null # whether 01/02/2024 is the first of February
