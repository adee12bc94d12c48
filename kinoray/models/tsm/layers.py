"""Layers that add temporal modeling to an image backbone.

Like the backbone around them, they take and return feature maps `(batch × time, channels, height, width)`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class TemporalShift(nn.Module):
    """Shifts a fraction of the channels between the frames of a clip, with zero padding at both ends.

    With `fold = channels // shift_div`, channels [0, fold) come from the next frame and [fold, 2 × fold) from the
    previous frame. If `online` is set, only channels [0, fold) are shifted, and they come from the previous frame.

    Attributes:
        is_streaming: Whether the input holds one frame of each stream, instead of whole clips.
        cache: While streaming, the shifted channels of the previous frames.
    """

    def __init__(self, num_segments: int, shift_div: int, online: bool = False) -> None:
        super().__init__()
        self.num_segments = num_segments
        self.shift_div = shift_div
        self.frame_offsets = (-1,) if online else (1, -1)  # the frame that each group of `fold` channels reads
        self.is_streaming = False
        self.cache: Tensor | None = None

    def forward(self, features: Tensor) -> Tensor:
        fold = features.shape[1] // self.shift_div
        if self.is_streaming:
            return self._shift_from_cache(features, fold)
        if torch.compiler.is_exporting():
            return _shift_by_padding(features, self.num_segments, fold, self.frame_offsets)
        return _ShiftFunction.apply(features, self.num_segments, fold, self.frame_offsets)

    def attach_to(self, layer: nn.Module) -> None:
        """Shift the input of `layer`. Unlike a wrapper module, the hook leaves its state-dict keys unchanged."""
        layer.add_module("shift", self)
        layer.register_forward_pre_hook(self._shift_input)

    def _shift_input(self, layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return self(*inputs)

    def _shift_from_cache(self, features: Tensor, fold: int) -> Tensor:
        current = features[:, :fold].clone()
        previous = torch.zeros_like(current) if self.cache is None else self.cache
        self.cache = current
        return torch.cat([previous, features[:, fold:]], dim=1)


def _shift_by_padding(features: Tensor, num_segments: int, fold: int, frame_offsets: tuple[int, ...]) -> Tensor:
    """Shift for ONNX, where slice assignment becomes a scatter, which is slow and missing from many runtimes."""
    group_sizes = [fold] * len(frame_offsets)
    *groups, unshifted = features.split([*group_sizes, features.shape[1] - sum(group_sizes)], dim=1)
    shifted_groups = []
    for group, offset in zip(groups, frame_offsets, strict=True):
        padded = F.pad(group.unflatten(0, (-1, num_segments)), (0, 0, 0, 0, 0, 0, 1, 1))
        shifted_groups.append(padded[:, 1 + offset : 1 + offset + num_segments].flatten(0, 1))
    return torch.cat([*shifted_groups, unshifted], dim=1)


class _ShiftFunction(torch.autograd.Function):
    """Writes each value once in both passes. Autograd's backward pass of a slice fills and adds a whole tensor."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, num_segments: int, fold: int, frame_offsets: tuple[int, ...]) -> Tensor:
        ctx.inverse_arguments = (num_segments, fold, tuple(-offset for offset in frame_offsets))
        shifted = torch.empty_like(features)
        source = features.unflatten(0, (-1, num_segments))
        target = shifted.unflatten(0, (-1, num_segments))
        for group_index, offset in enumerate(frame_offsets):
            channels = slice(group_index * fold, (group_index + 1) * fold)
            if offset > 0:
                target[:, :-1, channels] = source[:, 1:, channels]
                target[:, -1, channels] = 0
            else:
                target[:, 1:, channels] = source[:, :-1, channels]
                target[:, 0, channels] = 0
        unshifted_channels = slice(len(frame_offsets) * fold, None)
        target[:, :, unshifted_channels] = source[:, :, unshifted_channels]
        return shifted

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        return _ShiftFunction.apply(gradients[0], *ctx.inverse_arguments), None, None, None


class TemporalMaxPool(nn.Module):
    """Max pooling over the `num_segments` frames of each clip, with kernel size 3, stride 2 and padding 1."""

    def __init__(self, num_segments: int) -> None:
        super().__init__()
        self.num_segments = num_segments

    def forward(self, features: Tensor) -> Tensor:
        _, channels, height, width = features.shape
        # A channels-last clip can be viewed, without a copy, as an image of time × pixels.
        clips = features.permute(0, 2, 3, 1).reshape(-1, self.num_segments, height * width, channels)
        pooled = F.max_pool2d(clips.permute(0, 3, 1, 2), (3, 1), stride=(2, 1), padding=(1, 0))
        return pooled.permute(0, 2, 3, 1).reshape(-1, height, width, channels).permute(0, 3, 1, 2)


class NonLocalBlock(nn.Module):
    """Self-attention over the time, height and width of each clip (Wang et al., 2018), initialized as the identity."""

    def __init__(self, channels: int, num_segments: int) -> None:
        super().__init__()
        self.num_segments = num_segments
        self.query = nn.Conv2d(channels, channels // 2, 1)
        self.key = nn.Conv2d(channels, channels // 2, 1)
        self.value = nn.Conv2d(channels, channels // 2, 1)
        self.output = nn.Conv2d(channels // 2, channels, 1)
        self.norm = nn.BatchNorm2d(channels)
        nn.init.zeros_(self.norm.weight)

    def forward(self, features: Tensor) -> Tensor:
        keys = self._flatten_tokens(F.max_pool2d(self.key(features), 2))
        values = self._flatten_tokens(F.max_pool2d(self.value(features), 2))
        queries = self._flatten_tokens(self.query(features))
        attended = F.scaled_dot_product_attention(queries, keys, values, scale=1.0)
        attended = attended.reshape(features.shape[0], *features.shape[2:], -1).permute(0, 3, 1, 2)
        return features + self.norm(self.output(attended))

    def _flatten_tokens(self, features: Tensor) -> Tensor:
        """Reshape to `(batch, 1 head, time × height × width, channels)`."""
        batch_size = features.shape[0] // self.num_segments
        return features.permute(0, 2, 3, 1).reshape(batch_size, 1, -1, features.shape[1])
