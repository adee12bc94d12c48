"""The towers of a two-stream model: image models, split into named layers after which they can be fused.

Fully connected layers are implemented as convolutions, so a tower accepts a whole frame and returns logits for each
position.
"""

from collections import OrderedDict
from typing import Any

import timm
import torch
from timm.models import ResNet
from torch import nn

from kinoray.errors import format_suggestion, require
from kinoray.models.two_stream.config import CONV_LAYERS, TOWER_LAYERS

FC_WIDTHS = {"vgg16": (4096, 4096), "vggm": (4096, 2048)}  # of fc6 and fc7, which ResNets do not have
VGG16_STAGES = ((2, 64), (2, 128), (3, 256), (3, 512), (3, 512))  # the number of convolutions, and their width
MIN_CROP_SIZES = {"vgg16": 32, "vggm": 75}


def create_tower(arch: str, *, in_channels: int, num_classes: int, crop_size: int, dropout: float) -> nn.Sequential:
    """Return a randomly initialized tower whose children are named after `TOWER_LAYERS`.

    Args:
        arch: "vgg16", "vggm" or the name of a ResNet in timm.
        in_channels: The number of input channels.
        num_classes: The number of output channels.
        crop_size: The training crop, for which the tower returns a single position.
        dropout: The dropout probability after fc6 and fc7, or in a ResNet before fc8.
    """
    min_crop_size = MIN_CROP_SIZES.get(arch, 0)
    require(crop_size >= min_crop_size, f"{arch} needs a --crop-size of at least {min_crop_size}, not {crop_size}.")
    if arch == "vgg16":
        layers = _create_vgg16_layers(in_channels)
    elif arch == "vggm":
        layers = _create_vggm_layers(in_channels)
    else:
        layers = _create_resnet_layers(arch, in_channels)

    _, channels, kernel_size, _ = compute_output_shapes(nn.Sequential(layers), in_channels, crop_size)["pool5"]
    for name, out_channels in zip(("fc6", "fc7"), FC_WIDTHS.get(arch, ()), strict=False):
        layers[name] = nn.Sequential(*_create_conv_relu(channels, out_channels, kernel_size), nn.Dropout(dropout))
        channels = out_channels
        kernel_size = 1
    layers["fc8"] = nn.Sequential(nn.Dropout(0 if arch in FC_WIDTHS else dropout), create_head(channels, num_classes))
    return nn.Sequential(layers)


def create_head(in_channels: int, num_classes: int) -> nn.Conv2d:
    """Return a newly initialized linear classifier from `in_channels` to `num_classes`, as a 1×1 convolution."""
    head = nn.Conv2d(in_channels, num_classes, 1)
    nn.init.normal_(head.weight, std=0.001)
    nn.init.zeros_(head.get_parameter("bias"))
    return head


def compute_output_shapes(tower: nn.Module, in_channels: int, crop_size: int) -> dict[str, torch.Size]:
    """Return the output shape of each layer of `tower`, for a batch of two crops with `in_channels` and `crop_size`.

    The layers run on the meta device, so nothing is computed and no BatchNorm statistic changes.
    """
    features = torch.empty(2, in_channels, crop_size, crop_size, device="meta")
    shapes = {}
    for name, layer in tower.named_children():
        meta_state_dict = {key: torch.empty_like(tensor, device="meta") for key, tensor in layer.state_dict().items()}
        features = torch.func.functional_call(layer, meta_state_dict, features)
        shapes[name] = features.shape
    return shapes


def get_layer_names_through(layer_name: str) -> tuple[str, ...]:
    """Return the names in `TOWER_LAYERS` up to and including `layer_name`."""
    return TOWER_LAYERS[: TOWER_LAYERS.index(layer_name) + 1]


def remove_layers_after(tower: nn.Module, layer_name: str) -> None:
    """Delete the layers of `tower` that follow `layer_name`."""
    for name in _get_layers_after(tower, layer_name):
        delattr(tower, name)


def find_consumer_convs(tower: nn.Module, layer_name: str) -> list[nn.Conv2d]:
    """Return the convolutions of `tower` that read the channels of the layer `layer_name`.

    The list is empty if an identity shortcut also reads them, in which case their number cannot change.
    """
    next_layer = next(layer for layer in _get_layers_after(tower, layer_name).values() if list(layer.parameters()))
    first_conv = _find_first_conv(next_layer)
    residual_block: Any = next((module for module in next_layer.modules() if hasattr(module, "downsample")), None)
    if residual_block is None:
        return [first_conv]
    if residual_block.downsample is None:
        return []
    return [first_conv, _find_first_conv(residual_block.downsample)]


def _get_layers_after(tower: nn.Module, layer_name: str) -> dict[str, nn.Module]:
    earlier_names = get_layer_names_through(layer_name)
    return {name: layer for name, layer in tower.named_children() if name not in earlier_names}


def _find_first_conv(layer: nn.Module) -> nn.Conv2d:
    return next(module for module in layer.modules() if isinstance(module, nn.Conv2d))


def _create_conv_relu(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, padding: int = 0
) -> list[nn.Module]:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding)
    # Without BatchNorm, activations vanish under torch's default initialization.
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
    nn.init.zeros_(conv.get_parameter("bias"))
    return [conv, nn.ReLU(inplace=True)]


def _create_vgg16_layers(in_channels: int) -> OrderedDict[str, nn.Module]:
    layers = OrderedDict[str, nn.Module]()
    for name, (conv_count, out_channels) in zip(CONV_LAYERS, VGG16_STAGES, strict=True):
        stage: list[nn.Module] = [nn.MaxPool2d(2)] if layers else []
        for _ in range(conv_count):
            stage += _create_conv_relu(in_channels, out_channels, 3, padding=1)
            in_channels = out_channels
        layers[name] = nn.Sequential(*stage)
    layers["pool5"] = nn.MaxPool2d(2)
    return layers


def _create_vggm_layers(in_channels: int) -> OrderedDict[str, nn.Module]:
    """VGG-M-2048 (Chatfield et al., 2014). The temporal tower omits the second local response normalization."""

    def create_response_norm() -> nn.Module:
        return nn.LocalResponseNorm(size=5, alpha=5e-4, beta=0.75, k=2)

    is_spatial = in_channels == 3
    return OrderedDict(
        relu1=nn.Sequential(*_create_conv_relu(in_channels, 96, 7, stride=2)),
        relu2=nn.Sequential(
            create_response_norm(), nn.MaxPool2d(3, 2), *_create_conv_relu(96, 256, 5, stride=2, padding=1)
        ),
        relu3=nn.Sequential(
            create_response_norm() if is_spatial else nn.Identity(),
            nn.MaxPool2d(3, 2, ceil_mode=True),
            *_create_conv_relu(256, 512, 3, padding=1),
        ),
        relu4=nn.Sequential(*_create_conv_relu(512, 512, 3, padding=1)),
        relu5=nn.Sequential(*_create_conv_relu(512, 512, 3, padding=1)),
        pool5=nn.MaxPool2d(3, 2),
    )


def _create_resnet_layers(arch: str, in_channels: int) -> OrderedDict[str, nn.Module]:
    is_timm_model = ":" not in arch and timm.is_model(arch)
    resnet: Any = timm.create_model(arch, num_classes=0, in_chans=in_channels) if is_timm_model else None
    require(
        isinstance(resnet, ResNet),
        f"--arch and --temporal-arch take vgg16, vggm or a ResNet from timm, not {arch}."
        + format_suggestion(arch, [*FC_WIDTHS, *timm.list_models(module="resnet")]),
    )
    return OrderedDict(
        relu1=nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1),
        relu2=nn.Sequential(resnet.maxpool, resnet.layer1),
        relu3=resnet.layer2,
        relu4=resnet.layer3,
        relu5=resnet.layer4,
        pool5=nn.AdaptiveAvgPool2d(1),
    )
