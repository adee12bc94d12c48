# Compares window lengths, in frames (T in the TASED-Net paper).
job: saliency
settings:
  preset: dhf1k
grid:
  num_frames: [4, 8, 16, 32, 48]
  seed: [0, 1, 2]
