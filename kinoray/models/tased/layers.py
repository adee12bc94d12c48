"""The layers of TASED-Net: pooling and unpooling, the S3D encoder, and the decoder.

Feature maps are `(batch, channels, time, height, width)`, and the layers are tuned for a channels-last layout.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torchvision.models.video import S3D

from kinoray.models.tased.config import DecoderVariant, TASEDConfig, Upsampling

# Where the stages start in S3D's feature stack. The last pooling layer is at LAST_STAGE_START - 1.
MIXED_3_START = 4
MIXED_4_START = 7
LAST_STAGE_START = 14

UPSAMPLED_CHANNELS = (832, 480, 192)  # of the outputs of the first three decoder stages
DECODER_OUTPUT_CHANNELS = 4


class Kernel1d(NamedTuple):
    """The geometry of a pooling or convolution kernel along one dimension."""

    size: int
    stride: int
    padding: int


class SeparableMaxPool3d(nn.MaxPool3d):
    """Pools one dimension at a time in CPU inference, where torch's kernel spends most of its time on indices."""

    def forward(self, features: Tensor) -> Tensor:
        if features.requires_grad or not features.is_cpu or torch.compiler.is_exporting():
            return super().forward(features)
        return max_pool_separably(features, self.get_kernels(), dims=(2, 3, 4))

    def get_kernels(self) -> list[Kernel1d]:
        """Return the kernels along time, height and width."""
        arguments = (self.kernel_size, self.stride, self.padding)
        sizes, strides, paddings = ((value,) * 3 if isinstance(value, int) else value for value in arguments)
        return [Kernel1d(*values) for values in zip(sizes, strides, paddings, strict=True)]


def max_pool_separably(features: Tensor, kernels: Sequence[Kernel1d], dims: Sequence[int]) -> Tensor:
    """Return `features` max-pooled along each of `dims` in turn, with the corresponding one of `kernels`."""
    for dim, (size, stride, padding) in zip(dims, kernels, strict=True):
        if size == stride == 1:
            continue
        inputs = features.movedim(dim, 0)
        output_length = (len(inputs) + 2 * padding - size) // stride + 1
        pooled = inputs[::stride][:output_length].clone()  # the tap at offset 0 never falls into the padding
        for offset in range(-padding, size - padding):
            if offset == 0:
                continue
            first_output = 1 if offset < 0 else 0  # for the first output, a negative offset is in the padding
            tap = inputs[first_output * stride + offset :: stride][: output_length - first_output]
            outputs = pooled[first_output : first_output + len(tap)]
            torch.maximum(outputs, tap, out=outputs)
        features = pooled.movedim(0, dim)
    return features


def max_pool_with_indices(features: Tensor, kernel_size: int) -> tuple[Tensor, Tensor]:
    """Halve the height and width of `features` with a square kernel of `kernel_size`.

    Returns the pooled feature maps and the pooling indices, which count positions in time × height × width.
    """
    padding = (kernel_size - 1) // 2
    return F.max_pool3d_with_indices(features, (1, kernel_size, kernel_size), (1, 2, 2), (0, padding, padding))


def max_unpool(features: Tensor, indices: Tensor) -> Tensor:
    """Return `features` at twice the height and width, with each value at its position in the pooling `indices`.

    Because 3×3 pooling windows overlap, neighboring values can have the same index. The last one in raster order
    wins. torch's unpooling is nondeterministic in that case on a GPU, so this masks the others and scatter-adds.
    """
    batch_size, channels, time, height, width = features.shape
    values = features.movedim(1, -1)
    indices = indices.movedim(1, -1).int()

    is_overwritten = torch.zeros_like(indices, dtype=torch.bool)
    # For each offset to a neighbor, the slices that select all positions and their neighbors along one dimension.
    slice_pairs = {
        -1: (slice(1, None), slice(None, -1)),
        0: (slice(None), slice(None)),
        1: (slice(None, -1), slice(1, None)),
    }
    for row_offset, column_offset in ((0, 1), (1, -1), (1, 0), (1, 1)):  # the later neighbors in raster order
        rows, neighbor_rows = slice_pairs[row_offset]
        columns, neighbor_columns = slice_pairs[column_offset]
        neighbor_indices = indices[:, :, neighbor_rows, neighbor_columns]
        is_overwritten[:, :, rows, columns] |= indices[:, :, rows, columns] == neighbor_indices

    unpooled = values.new_zeros(batch_size, time * height * width * 4, channels)
    unpooled.scatter_add_(1, indices.flatten(1, 3).long(), values.masked_fill(is_overwritten, 0).flatten(1, 3))
    return unpooled.unflatten(1, (time, 2 * height, 2 * width)).movedim(-1, 1)


class TemporalConv3d(nn.Conv3d):
    """A k×1×1 convolution that shares the parameters of `conv`, and runs as a 2-D convolution.

    For two frames, oneDNN's 3-D kernel computes invalid bfloat16 weight gradients.
    """

    def __init__(self, conv: Any) -> None:
        # On the meta device, initialization draws no random numbers.
        super().__init__(
            conv.in_channels, conv.out_channels, conv.kernel_size, conv.stride, conv.padding, device="meta"
        )
        self.weight = conv.weight
        self.bias = conv.bias

    def forward(self, features: Tensor) -> Tensor:
        stride = (self.stride[0], 1)
        padding = (int(self.padding[0]), 0)
        outputs = F.conv2d(features.flatten(3), self.weight[..., 0], self.bias, stride, padding)
        return outputs.unflatten(3, features.shape[3:])


def create_encoder(config: TASEDConfig) -> nn.Sequential:
    """Return S3D's feature stack, which reduces the frames of `config` to `config.encoded_frame_count`."""
    encoder = S3D(norm_layer=_create_batch_norm).features
    for parent in list(encoder.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.MaxPool3d):
                setattr(parent, name, SeparableMaxPool3d(layer.kernel_size, layer.stride, layer.padding))
            elif isinstance(layer, nn.Conv3d) and layer.kernel_size[0] > 1:
                setattr(parent, name, TemporalConv3d(layer))
    # Only the temporal part of the last pooling layer stays here. The model pools spatially, to get the indices.
    encoder[LAST_STAGE_START - 1] = SeparableMaxPool3d((config.num_frames // 4 // config.encoded_frame_count, 1, 1))
    return encoder


def create_decoder(config: TASEDConfig) -> nn.ModuleList:
    """Return the four decoder stages of `config`. Each of the first three is followed by an upsampling."""
    return nn.ModuleList(
        [
            nn.Sequential(*_create_temporal_block(1024, frame_count=1), *_create_transposed_block(1024, 832, 3)),
            nn.Sequential(*_create_transposed_block(832, 480, 3)),
            nn.Sequential(*_create_transposed_block(480, 192, 3)),
            nn.Sequential(*_create_last_stage(config.decoder, config.encoded_frame_count)),
        ]
    )


def create_upsampler(upsampling: Upsampling, channels: int) -> nn.Sequential:
    """Return layers that double the size of `channels` feature maps. Unpooling has none."""
    if upsampling == "tri":
        return nn.Sequential(nn.Upsample(scale_factor=(1, 2, 2), mode="trilinear"))
    if upsampling == "trp":
        return nn.Sequential(*_create_transposed_block(channels, channels, 2))
    return nn.Sequential()


def fold_batch_norms(model: nn.Module) -> None:
    """Fold each BatchNorm of `model`, which must be in eval mode, into the convolution before it."""
    for layers in [module for module in model.modules() if isinstance(module, nn.Sequential)]:
        for index, (conv, norm) in enumerate(pairwise(list(layers))):
            if isinstance(conv, nn.Conv3d | nn.ConvTranspose3d) and isinstance(norm, nn.BatchNorm3d):
                layers[index] = fuse_conv_bn_eval(conv, norm, transpose=isinstance(conv, nn.ConvTranspose3d))
                layers[index + 1] = nn.Identity()


def _create_last_stage(variant: DecoderVariant, frame_count: int) -> list[nn.Module]:
    """Return layers that quadruple the height and width, and reduce `frame_count` frames to one."""
    first_reduction = 2 if frame_count % 2 == 0 else 1
    second_reduction = frame_count // first_reduction
    match variant:
        case "late":
            return [
                *_create_transposed_block(192, 64, 4),
                *_create_transposed_block(64, 4, 4),
                *_create_temporal_block(4, frame_count),
            ]
        case "early-two-step":
            return [
                *_create_temporal_block(192, first_reduction),
                *_create_transposed_block(192, 64, 4),
                *_create_temporal_block(64, second_reduction),
                *_create_transposed_block(64, 4, 4),
            ]
        case "late-two-step":
            return [
                *_create_transposed_block(192, 64, 4),
                *_create_temporal_block(64, first_reduction),
                *_create_transposed_block(64, 4, 4),
                *_create_temporal_block(4, second_reduction),
            ]
        case _:  # the released model
            return [
                *_create_transposed_block(192, 64, 4),
                *_create_temporal_block(64, first_reduction),
                *_create_transposed_block(64, 4, 1),
                *_create_temporal_block(4, second_reduction),
                _create_transposed_conv(4, 4, 4),
            ]


def _create_temporal_block(channels: int, frame_count: int) -> list[nn.Module]:
    """Return a convolution that reduces every `frame_count` frames to one, with BatchNorm and ReLU."""
    kernel_size = (frame_count, 1, 1)
    return _add_norm_and_activation(nn.Conv3d(channels, channels, kernel_size, stride=kernel_size, bias=False))


def _create_transposed_block(in_channels: int, out_channels: int, kernel_size: int) -> list[nn.Module]:
    return _add_norm_and_activation(_create_transposed_conv(in_channels, out_channels, kernel_size))


def _create_transposed_conv(in_channels: int, out_channels: int, kernel_size: int) -> nn.ConvTranspose3d:
    """Return a spatial convolution that doubles the height and width if `kernel_size` is even, and else keeps them."""
    stride = 2 if kernel_size % 2 == 0 else 1
    padding = (kernel_size - 1) // 2
    return nn.ConvTranspose3d(
        in_channels, out_channels, (1, kernel_size, kernel_size), (1, stride, stride), (0, padding, padding), bias=False
    )


def _add_norm_and_activation(conv: nn.Conv3d | nn.ConvTranspose3d) -> list[nn.Module]:
    return [conv, _create_batch_norm(conv.out_channels), nn.ReLU(inplace=True)]


def _create_batch_norm(channels: int) -> nn.BatchNorm3d:
    return nn.BatchNorm3d(channels, eps=0.001)
