# Two-stream fusion on UCF101: mean accuracy over the three official splits.
job: fusion
settings:
  preset: ucf101
grid:
  fold: [1, 2, 3]
