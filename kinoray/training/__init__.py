"""The trainer, checkpoints, the Ray Train launcher, runs and sweeps."""
