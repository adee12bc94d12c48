"""Sliding-window inference that computes the activations shared by consecutive windows only once.

A layer's output at one time step depends on a few time steps of its input. Each window is therefore held as a list
of time steps, and an output that an earlier window computed from the same input objects comes from a cache. Near the
ends of a window, temporal padding makes the outputs specific to that window. Those outputs spread inward from layer
to layer, and once they are most of the window, it continues as a single tensor.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.video.s3d import SepInceptionBlock3D

from kinoray.models.tased.layers import Kernel1d, SeparableMaxPool3d, max_pool_separably

CACHE_LIFETIME_WINDOWS = 4  # time is halved twice, so a time step is reused every fourth window at the latest
MIN_REUSABLE_FRACTION = 0.4  # of a window's time steps; below it, processing them one by one is slower

_TIME_DIM = 1  # in (batch, time, height, width, channels)
_CHANNEL_DIM = 4


class EncoderDecoder(Protocol):
    """The methods of the model that `SlidingWindowPredictor` calls."""

    def preprocess(self, clips: Tensor) -> Tensor: ...

    def encode(self, inputs: Any, apply_layers: Callable[[nn.Module, Any], Any]) -> tuple[Any, ...]: ...

    def decode(self, features: Tensor, *auxiliary_features: Tensor) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class TimeStep:
    """The activations of one layer at one time step. Instances compare by identity, and serve as cache keys."""

    features: Tensor  # (1, channels, 1, height, width)
    is_reusable: bool = True  # whether it is independent of temporal padding


type _Taps = Sequence[TimeStep | None]  # the inputs of one output time step; None is padding
type _Window = list[TimeStep] | Tensor


class _CacheEntry(NamedTuple):
    output: TimeStep
    last_used_window: int


class SlidingWindowPredictor:
    """Runs `model` on the consecutive windows of one video. Its memory does not grow with the video's length."""

    def __init__(self, model: EncoderDecoder) -> None:
        self._model = model
        self._window_index = 0
        self._cache: dict[tuple[Hashable, ...], _CacheEntry] = {}

    def prepare_frame(self, pixels: Tensor) -> TimeStep:
        """Convert uint8 `pixels` (height, width, 3) to a time step. Windows reuse work where they share the result."""
        return TimeStep(self._model.preprocess(pixels[None, None]))

    def predict_window(self, window: list[TimeStep]) -> Tensor:
        """Return the saliency map (height, width) for the last frame of `window`."""
        self._window_index += 1
        encoded = self._model.encode(window, self._apply_layers)
        self._cache = {
            key: entry
            for key, entry in self._cache.items()
            if self._window_index - entry.last_used_window < CACHE_LIFETIME_WINDOWS
        }
        return self._model.decode(*map(_stack_window, encoded))[0]

    def _apply_layers(self, layers: nn.Module, window: _Window) -> _Window:
        for layer in layers if isinstance(layers, nn.Sequential) else [layers]:
            if isinstance(window, list) and _is_worth_caching(window):
                window = self._apply_per_step(layer, window)
            else:
                window = layer(_stack_window(window))
        return window

    def _apply_per_step(self, layer: nn.Module, steps: list[TimeStep]) -> list[TimeStep]:
        match layer:
            case SepInceptionBlock3D():
                branches = [self._apply_per_step(branch, steps) for branch in layer.children()]
                return [
                    self._compute_cached(layer, taps, _concatenate_channels) for taps in zip(*branches, strict=True)
                ]
            case nn.Sequential() if isinstance(layer[0], nn.Conv3d):  # a convolution, then pointwise layers
                conv = layer[0]
                temporal_kernel = Kernel1d(conv.kernel_size[0], conv.stride[0], int(conv.padding[0]))
                convolve = partial(_apply_conv_block, layer)
                return [self._compute_cached(layer, taps, convolve) for taps in _get_taps(steps, temporal_kernel)]
            case nn.Sequential():
                for child in layer:
                    steps = self._apply_per_step(child, steps)
                return steps
            case SeparableMaxPool3d():
                temporal_kernel, *spatial_kernels = layer.get_kernels()
                pool_spatially = partial(_pool_spatially, spatial_kernels)
                steps = [self._compute_cached((layer, "space"), [step], pool_spatially) for step in steps]
                return [
                    self._compute_cached((layer, "time"), taps, _pool_temporally)
                    for taps in _get_taps(steps, temporal_kernel)
                ]
        raise TypeError(f"sliding-window inference does not support the layer {layer}")

    def _compute_cached(self, operation: Hashable, taps: _Taps, compute: Callable[[_Taps], Tensor]) -> TimeStep:
        key = (operation, *taps)
        if key in self._cache:
            output = self._cache[key].output
        else:
            output = TimeStep(compute(taps), is_reusable=all(tap and tap.is_reusable for tap in taps))
        if output.is_reusable:
            self._cache[key] = _CacheEntry(output, self._window_index)
        return output


def _is_worth_caching(steps: list[TimeStep]) -> bool:
    return sum(step.is_reusable for step in steps) > MIN_REUSABLE_FRACTION * len(steps)


def _get_taps(steps: list[TimeStep], kernel: Kernel1d) -> list[_Taps]:
    """Return the inputs of each output time step of `kernel`."""
    padding = [None] * kernel.padding
    padded = [*padding, *steps, *padding]
    return [padded[start : start + kernel.size] for start in range(0, len(padded) - kernel.size + 1, kernel.stride)]


def _get_features(taps: _Taps) -> list[Tensor]:
    return [tap.features for tap in taps if tap]


def _apply_conv_block(block: nn.Sequential, taps: _Taps) -> Tensor:
    conv, *pointwise_layers = block
    assert isinstance(conv, nn.Conv3d)
    weight: Tensor = conv.weight
    if None in taps:  # padding contributes nothing, so the kernel is cropped to the other taps
        tap_indices = [index for index, tap in enumerate(taps) if tap]
        weight = weight[:, :, tap_indices[0] : tap_indices[-1] + 1]
    stride = (1, *conv.stride[1:])
    padding = (0, *map(int, conv.padding[1:]))
    features = F.conv3d(_concatenate(_get_features(taps), _TIME_DIM), weight, conv.bias, stride, padding)
    for layer in pointwise_layers:
        features = layer(features)
    return features


def _pool_spatially(kernels: list[Kernel1d], taps: _Taps) -> Tensor:
    (features,) = _get_features(taps)
    return max_pool_separably(features, kernels, dims=(3, 4))


def _pool_temporally(taps: _Taps) -> Tensor:
    return reduce(torch.maximum, _get_features(taps))


def _concatenate_channels(taps: _Taps) -> Tensor:
    return _concatenate(_get_features(taps), _CHANNEL_DIM)


def _stack_window(window: _Window) -> Tensor:
    return _concatenate(_get_features(window), _TIME_DIM) if isinstance(window, list) else window


def _concatenate(tensors: list[Tensor], dim: int) -> Tensor:
    """Concatenate along `dim` of (batch, time, height, width, channels), so that the result is channels-last."""
    if len(tensors) == 1:
        return tensors[0]
    return torch.cat([tensor.movedim(1, -1) for tensor in tensors], dim).movedim(-1, 1)
