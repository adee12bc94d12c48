# Compares TSN (no shift) with the temporal shift inside the residual branch and before the whole block.
job: tsm
settings:
  preset: kinetics400
grid:
  - {shift: false, seed: [0, 1, 2]}
  - {shift_place: [blockres, block], seed: [0, 1, 2]}
