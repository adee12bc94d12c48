# Compares the layers at which the two towers are fused.
job: fusion
settings:
  preset: ucf101
  over_time: 2d-pool
  keep_temporal: false
grid:
  fuse_at: [relu2, relu3, relu4, relu5, [relu5, fc8]]
  seed: [0, 1, 2]
