# Compares the fraction of channels that are shifted, both directions together: all, 1/2, 1/4 and 1/8.
job: tsm
settings:
  preset: kinetics400
grid:
  shift_div: [2, 4, 8, 16]
  seed: [0, 1, 2]
