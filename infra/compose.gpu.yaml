# An override for compose.yaml that gives the worker all of the host's GPUs.
services:
  ray-worker:
    image: kinoray:cuda
    build:
      args:
        TORCH_INDEX: https://pypi.org/simple
    shm_size: 8gb # NCCL and Ray's object store both use shared memory.
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
