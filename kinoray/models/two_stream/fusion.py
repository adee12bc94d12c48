"""The layers that fuse the feature maps `(batch, time, channels, height, width)` of two towers."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kinoray.data.chunk_spec import CHANNEL_COUNTS
from kinoray.errors import require
from kinoray.models.two_stream.config import CONV_LAYERS, FusionMethod, TwoStreamConfig
from kinoray.models.two_stream.towers import (
    compute_output_shapes,
    create_head,
    find_consumer_convs,
    remove_layers_after,
)

# The initial weights of the towers in a fusion. In the paper, temporal activations are about a third as large.
SPATIAL_WEIGHT = 0.25
TEMPORAL_WEIGHT = 0.75

MAX_BILINEAR_FEATURES = 2**20


class FeatureShape(NamedTuple):
    """The shape of a tower's square feature maps for a training crop."""

    channels: int
    size: int


class FusionLayer(nn.Module):
    """Combines the spatial and the temporal feature maps.

    Args:
        method: How to combine them.
        spatial_shape: The shape of the spatial feature maps.
        temporal_shape: The shape of the temporal feature maps.
        is_3d: For "conv", whether the kernel is 3×3×3 instead of 1×1×1.
        identity_init: For "conv", whether it is initialized as a weighted sum of its inputs.
        apply_relu: For "conv", whether a ReLU follows.
    """

    def __init__(
        self,
        method: FusionMethod,
        spatial_shape: FeatureShape,
        temporal_shape: FeatureShape,
        *,
        is_3d: bool = False,
        identity_init: bool = True,
        apply_relu: bool = True,
    ) -> None:
        super().__init__()
        size = max(spatial_shape.size, temporal_shape.size)
        self.method = method
        self.apply_relu = apply_relu
        self.is_fully_connected = size == 1
        self.enlarge = nn.ModuleList(_create_upsampler(shape, size) for shape in (spatial_shape, temporal_shape))
        if method == "conv":
            kernel_size = 3 if is_3d else 1
            in_channels = spatial_shape.channels + temporal_shape.channels
            padding = (0, kernel_size // 2, kernel_size // 2)
            self.convolution = nn.Conv3d(in_channels, spatial_shape.channels, kernel_size, padding=padding)
            if identity_init:
                _init_as_weighted_sum(self.convolution, spatial_shape.channels, temporal_shape.channels)

    def forward(self, spatial: Tensor, temporal: Tensor) -> Tensor:
        spatial, temporal = self._align_sizes(spatial, temporal)
        if self.method == "sum":
            return spatial + temporal
        if self.method == "max":
            return torch.maximum(spatial, temporal)
        if self.method == "bilinear":  # (batch, time, spatial channels × temporal channels, 1, 1)
            return (spatial.flatten(3) @ temporal.flatten(3).mT).flatten(2)[..., None, None]

        stacked = torch.cat([spatial.movedim(2, -1), temporal.movedim(2, -1)], -1)  # stays channels-last in memory
        if self.method == "concat":
            return stacked.movedim(-1, 2)
        # If oneDNN pads the time dimension itself, it computes invalid bfloat16 gradients for two chunks.
        time_padding = self.convolution.kernel_size[0] // 2
        stacked = F.pad(stacked, (0, 0, 0, 0, 0, 0, time_padding, time_padding))
        fused = self.convolution(stacked.movedim(-1, 1)).transpose(1, 2)
        return fused.relu() if self.apply_relu else fused

    def _align_sizes(self, spatial: Tensor, temporal: Tensor) -> tuple[Tensor, Tensor]:
        spatial = apply_per_frame(self.enlarge[0], spatial)
        temporal = apply_per_frame(self.enlarge[1], temporal)
        # On a whole frame, the fully connected layers of different towers yield different numbers of positions.
        if self.is_fully_connected and spatial.shape[3:] != temporal.shape[3:]:
            temporal = apply_per_frame(nn.AdaptiveAvgPool2d((spatial.shape[3], spatial.shape[4])), temporal)
        height = max(spatial.shape[3], temporal.shape[3])
        width = max(spatial.shape[4], temporal.shape[4])
        return _pad_to_size(spatial, height, width), _pad_to_size(temporal, height, width)


class SignedSqrtNorm(nn.Module):
    """Prepares bilinear features for a linear SVM: the signed square root, followed by L2 normalization."""

    def forward(self, features: Tensor) -> Tensor:
        features = features.to(torch.promote_types(features.dtype, torch.float32))
        # The clamp keeps the gradient finite at zero. ONNX's optimizer would remove an added epsilon as negligible.
        return F.normalize(features * features.abs().clamp_min(1e-12).rsqrt(), dim=1)


def apply_per_frame(layer: nn.Module, features: Tensor) -> Tensor:
    """Return the output of the 2-D `layer` for each frame of `features`, which start with (batch, time)."""
    return layer(features.flatten(0, 1)).unflatten(0, features.shape[:2])


def fuse_towers(spatial_tower: nn.Module, temporal_tower: nn.Module, config: TwoStreamConfig) -> nn.ModuleDict:
    """Return the fusion layers of `config`, by the name of the tower layer that each follows.

    `spatial_tower` is adapted in place to read the fused features, and `temporal_tower` loses its unused layers.
    """
    spatial_shapes = compute_output_shapes(spatial_tower, CHANNEL_COUNTS["rgb"], config.crop_size)
    temporal_shapes = compute_output_shapes(temporal_tower, CHANNEL_COUNTS["flow"], config.crop_size)
    fusion_layers = nn.ModuleDict()
    for layer_name in config.fuse_at:
        require(
            layer_name in spatial_shapes and layer_name in temporal_shapes,
            f"--fuse-at {layer_name}: a ResNet has only fc8 after relu5.",
        )
        spatial_shape = FeatureShape(*spatial_shapes[layer_name][1:3])
        temporal_shape = FeatureShape(*temporal_shapes[layer_name][1:3])
        # As in the paper, a second fusion at fc8 sums the logits.
        method = "sum" if layer_name == "fc8" and fusion_layers else config.fusion
        require(
            method not in ("sum", "max") or spatial_shape.channels == temporal_shape.channels,
            f"At {layer_name} the towers have {spatial_shape.channels} and {temporal_shape.channels} channels, "
            f"so --fusion {method} cannot combine them. Use --fusion conv.",
        )
        fusion_layers[layer_name] = FusionLayer(
            method,
            spatial_shape,
            temporal_shape,
            is_3d=config.over_time == "3d-conv" and layer_name in CONV_LAYERS,
            identity_init=config.identity_start,
            apply_relu=layer_name != "fc8",
        )
        if method == "concat":
            _widen_consumer_convs(spatial_tower, layer_name, temporal_shape.channels)
        if method == "bilinear":
            feature_count = spatial_shape.channels * temporal_shape.channels
            _replace_with_svm_head(spatial_tower, layer_name, feature_count, config.num_classes)
    if config.last_temporal_layer:
        remove_layers_after(temporal_tower, config.last_temporal_layer)
    return fusion_layers


def widen_kernel(kernel: Tensor, temporal_channels: int) -> Tensor:
    """Return `kernel` with `temporal_channels` more input channels, so that it reads the towers' weighted sum."""
    out_channels, spatial_channels, *kernel_size = kernel.shape
    padding = kernel.new_zeros(out_channels, max(0, temporal_channels - spatial_channels), *kernel_size)
    temporal_kernel = torch.cat([kernel[:, :temporal_channels], padding], 1)
    return torch.cat([kernel * SPATIAL_WEIGHT, temporal_kernel * TEMPORAL_WEIGHT], 1)


def _widen_consumer_convs(tower: nn.Module, layer_name: str, temporal_channels: int) -> None:
    convs = find_consumer_convs(tower, layer_name)
    require(
        convs,
        f"In this ResNet an identity shortcut follows {layer_name}, so it cannot take a concatenation. "
        "Use another --fuse-at, or --fusion conv.",
    )
    for conv in convs:
        conv.weight = nn.Parameter(widen_kernel(conv.weight.detach(), temporal_channels))
        conv.in_channels += temporal_channels


def _replace_with_svm_head(tower: nn.Module, layer_name: str, feature_count: int, num_classes: int) -> None:
    """Replace the layers after `layer_name` by a linear classifier on bilinear features."""
    require(
        feature_count <= MAX_BILINEAR_FEATURES,
        f"Bilinear fusion at {layer_name} would give {feature_count:,} features, "
        f"but the limit is {MAX_BILINEAR_FEATURES:,}. Use an earlier layer as --fuse-at.",
    )
    remove_layers_after(tower, layer_name)
    tower.add_module("fc8", nn.Sequential(SignedSqrtNorm(), create_head(feature_count, num_classes)))


def _pad_to_size(features: Tensor, height: int, width: int) -> Tensor:
    return F.pad(features, (0, width - features.shape[4], 0, height - features.shape[3]))


@torch.no_grad()
def _init_as_weighted_sum(conv: nn.Conv3d, spatial_channels: int, temporal_channels: int) -> None:
    """Initialize `conv` as two weighted identity matrices. A 3×3×3 kernel multiplies them by a Gaussian with σ = 1."""
    spatial_identity = torch.eye(spatial_channels) * SPATIAL_WEIGHT
    temporal_identity = torch.eye(spatial_channels, temporal_channels) * TEMPORAL_WEIGHT
    identities = torch.cat([spatial_identity, temporal_identity], 1)
    kernel_size = conv.kernel_size[0]
    gaussian = (-((torch.arange(kernel_size) - kernel_size // 2) ** 2) / 2).softmax(0)
    conv.weight.copy_(torch.einsum("oi,t,h,w->oithw", identities, gaussian, gaussian, gaussian))
    conv.get_parameter("bias").zero_()


def _create_upsampler(shape: FeatureShape, target_size: int) -> nn.Module:
    """Return a depthwise transposed convolution to `target_size`, initialized as bilinear interpolation.

    Feature maps that lack only one row and one column need none, because `FusionLayer` pads them with zeros.
    """
    if target_size - shape.size <= 1:
        return nn.Identity()
    stride = target_size // shape.size
    kernel_size = target_size - (shape.size - 1) * stride
    layer = nn.ConvTranspose2d(shape.channels, shape.channels, kernel_size, stride, groups=shape.channels, bias=False)
    triangle = (kernel_size + 1) / 2 - (torch.arange(kernel_size) - (kernel_size - 1) / 2).abs()
    # The taps that reach one output position must sum to 1, so that a constant input stays constant.
    tap_sums = torch.stack([triangle[index % stride :: stride].sum() for index in range(kernel_size)])
    triangle = triangle / tap_sums
    with torch.no_grad():
        layer.weight.copy_(triangle[:, None] * triangle)
    return layer
