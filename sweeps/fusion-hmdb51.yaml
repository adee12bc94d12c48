# Two-stream fusion on HMDB51: mean accuracy over the three official splits.
job: fusion
settings:
  preset: hmdb51
grid:
  fold: [1, 2, 3]
