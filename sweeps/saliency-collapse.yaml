# Compares the decoder stages at which the time dimension is reduced. The two-step decoders need at least 32 frames.
job: saliency
settings:
  preset: dhf1k
  num_frames: 32
grid:
  decoder: [late, early-two-step, late-two-step, released]
  seed: [0, 1, 2]
