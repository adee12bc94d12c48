# Compares the number of frames in a clip.
job: tsm
settings:
  preset: kinetics400
grid:
  num_segments: [4, 8, 16]
  seed: [0, 1, 2]
