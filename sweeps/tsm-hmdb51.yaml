# TSM on HMDB51: mean accuracy over the three official splits.
# The published result fine-tunes a Kinetics model. To do the same, add --tune-from MODEL.
job: tsm
settings:
  preset: hmdb51
grid:
  fold: [1, 2, 3]
