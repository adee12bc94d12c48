# The mean over UCF101's three splits. The published result starts from Kinetics: add --tune-from MODEL.
job: tsm
settings:
  preset: ucf101
grid:
  fold: [1, 2, 3]
