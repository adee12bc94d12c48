"""Layers and layer utilities that model families share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Normalize(nn.Module):
    """Converts uint8 pixels `(..., channels)` to normalized floats, so that a model needs no separate preprocessing.

    `mean` and `std` refer to values in 0..1, and have one item per channel or a single item for all channels.
    """

    scale: Tensor
    offset: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("scale", 1 / (255 * torch.tensor(std)), persistent=False)
        self.register_buffer("offset", -torch.tensor(mean) / torch.tensor(std), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return pixels.to(self.scale.dtype).mul_(self.scale).add_(self.offset)


def get_batch_norms(module: nn.Module) -> dict[str, nn.Module]:
    """Return the BatchNorm layers inside `module` by name, in definition order."""
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)}
