# Compares methods of temporal pooling after the fusion.
job: fusion
settings:
  preset: ucf101
grid:
  over_time: [2d-pool, 3d-pool, 3d-conv]
  seed: [0, 1, 2]
