"""The optimizer and the learning-rate schedules."""

import math

import torch

from kinoray.config.train import TrainConfig
from kinoray.models.base import VideoModel

DECAY_FACTOR = 0.1
MAX_PLATEAU_DECAYS = 2


def create_optimizer(model: VideoModel, config: TrainConfig) -> torch.optim.Optimizer:
    """Return the optimizer that `config` selects, over the parameter groups of `model`."""
    groups = [
        {"params": group.parameters, "weight_decay": group.weight_decay, "lr_override": group.lr_override}
        for group in model.get_parameter_groups(config)
    ]
    if config.optimizer == "adamw":
        return torch.optim.AdamW(groups, config.lr, betas=(config.momentum, 0.999), fused=True)
    return torch.optim.SGD(groups, config.lr, momentum=config.momentum, fused=True)


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    """Apply the scheduled `learning_rate` to each group of an `optimizer` from `create_optimizer`."""
    for group in optimizer.param_groups:
        override = group["lr_override"]
        group["lr"] = learning_rate * override.scale + override.constant


def compute_learning_rate(step: int, steps_per_epoch: int, config: TrainConfig, plateau_count: int = 0) -> float:
    """Return the scheduled learning rate, including warmup.

    Args:
        step: The zero-based optimizer step.
        steps_per_epoch: The number of steps in an epoch.
        config: The base learning rate and the schedule.
        plateau_count: The number of plateaus so far, for the plateau schedule.
    """
    epoch = step / steps_per_epoch
    warmup_steps = max(1, config.warmup_epochs * steps_per_epoch)
    learning_rate = config.lr * min(1, (step + 1) / warmup_steps)
    if config.lr_type == "cos":
        return learning_rate * (1 + math.cos(math.pi * epoch / config.epochs)) / 2
    if config.lr_type == "plateau":
        return learning_rate * DECAY_FACTOR ** min(plateau_count, MAX_PLATEAU_DECAYS)
    position = step if config.lr_unit == "step" else epoch
    return learning_rate * DECAY_FACTOR ** sum(position >= milestone for milestone in config.lr_steps)
