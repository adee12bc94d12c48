# Compares fusion methods, with the two towers fused at relu5.
job: fusion
settings:
  preset: ucf101
  over_time: 2d-pool
  keep_temporal: false
grid:
  fusion: [average, sum, max, concat, bilinear, conv]
  seed: [0, 1, 2]
