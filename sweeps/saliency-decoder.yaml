# Compares the decoder's upsampling methods: max unpooling, trilinear interpolation and transposed convolution.
job: saliency
settings:
  preset: dhf1k
grid:
  upsampling: [unpool, tri, trp]
  seed: [0, 1, 2]
