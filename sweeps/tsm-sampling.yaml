# Compares sparse sampling over the whole video with dense sampling from 64 consecutive frames.
job: tsm
settings:
  preset: kinetics400
grid:
  sampling: [sparse, dense]
  seed: [0, 1, 2]
