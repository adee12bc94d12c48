"""TSM's timm backbones: their pretrained configs, and where the temporal layers go in them."""

from collections import OrderedDict
from dataclasses import replace
from typing import Any

import timm
from timm.models import PretrainedCfg, ResNet
from torch import nn

from kinoray.errors import format_suggestion, require
from kinoray.models.tsm.config import TSMConfig
from kinoray.models.tsm.layers import NonLocalBlock, TemporalMaxPool, TemporalShift
from kinoray.models.weights import resolve_imagenet_name

RESNET_STAGES = ("layer1", "layer2", "layer3", "layer4")
NON_LOCAL_BLOCK_INDICES = {"layer2": (0, 2), "layer3": (0, 2, 4)}  # the blocks that a non-local block follows
RESNET101_STAGE3_DEPTH = 23


def check_backbone_name(arch: str) -> None:
    """Raise `UserError` unless `arch` names a model that is built into timm."""
    require(
        ":" not in arch and timm.is_model(arch),
        f"--arch {arch}: timm has no such model.{format_suggestion(arch, timm.list_models())}",
    )


def get_pretrained_config(arch: str) -> PretrainedCfg:
    """Return timm's description of the ImageNet weights for `arch`, which may include a pretrained tag."""
    check_backbone_name(arch)
    pretrained_config = timm.models.get_pretrained_cfg(resolve_imagenet_name(arch))
    assert pretrained_config is not None
    return pretrained_config


def apply_pretrained_config(config: TSMConfig) -> TSMConfig:
    """Return `config` with the normalization of its backbone's ImageNet weights, and without their tag in `arch`."""
    pretrained_config = get_pretrained_config(config.arch)
    return replace(config, arch=config.arch.partition(".")[0], mean=pretrained_config.mean, std=pretrained_config.std)


def get_classifier_names(arch: str) -> list[str]:
    """Return the names of the classifier layers in the ImageNet weights for `arch`."""
    classifier = get_pretrained_config(arch).classifier
    return [classifier] if isinstance(classifier, str) else list(classifier or ())


def get_first_conv_name(backbone: Any) -> str:
    """Return the name of the convolution that reads the input of the timm model `backbone`."""
    first_conv = backbone.pretrained_cfg["first_conv"]
    return first_conv if isinstance(first_conv, str) else first_conv[0]


def get_early_layers(resnet: ResNet, stage_count: int) -> list[nn.Module]:
    """Return the stem of `resnet` and the blocks of its first `stage_count` stages, without non-local blocks."""
    layers = [resnet.get_submodule("conv1"), resnet.get_submodule("bn1")]
    for stage_name in RESNET_STAGES[:stage_count]:
        layers += [
            block for block in resnet.get_submodule(stage_name).children() if not isinstance(block, NonLocalBlock)
        ]
    return layers


def insert_temporal_layers(backbone: nn.Module, config: TSMConfig) -> None:
    """Add the shifts, temporal pooling and non-local blocks of `config` to `backbone`, in place.

    Raises:
        UserError: If the backbone does not support the requested layers.
    """
    if isinstance(backbone, ResNet):
        _insert_into_resnet(backbone, config)
        return
    require(
        not (config.non_local or config.temporal_pool or (config.shift and config.shift_place == "block")),
        f"--non-local, --temporal-pool and --shift-place block need a ResNet or ResNeXt, not --arch {config.arch}.",
    )
    if config.shift:
        require(
            config.arch.startswith("mobilenetv2"),
            f"The temporal shift supports ResNet, ResNeXt and MobileNetV2, not --arch {config.arch}. "
            "Add --no-shift to train it as a TSN.",
        )
        _insert_into_mobilenet(backbone, config)


def _insert_into_resnet(resnet: ResNet, config: TSMConfig) -> None:
    num_segments = config.num_segments
    # As published, ResNet-101 and deeper models shift in every second residual branch.
    stage3_depth = len(list(resnet.get_submodule("layer3").children()))
    shift_interval = 2 if stage3_depth >= RESNET101_STAGE3_DEPTH else 1
    stage_infos: list[Any] = resnet.feature_info[1:]  # the first entry describes the stem

    for stage_name, stage_info in zip(RESNET_STAGES, stage_infos, strict=True):
        layers = OrderedDict[str, nn.Module]()
        if config.temporal_pool and stage_name == "layer2":
            layers["pool"] = TemporalMaxPool(num_segments)
            num_segments = (num_segments + 1) // 2
        for block_index, block in enumerate(resnet.get_submodule(stage_name).children()):
            shift = TemporalShift(num_segments, config.shift_div, config.online)
            if config.shift and config.shift_place == "block":
                shift.attach_to(block)
            elif config.shift and block_index % shift_interval == 0:
                shift.attach_to(block.get_submodule("conv1"))
            layers[str(block_index)] = block
            if config.non_local and block_index in NON_LOCAL_BLOCK_INDICES.get(stage_name, ()):
                layers[f"non_local{block_index}"] = NonLocalBlock(stage_info["num_chs"], num_segments)
        setattr(resnet, stage_name, nn.Sequential(layers))


def _insert_into_mobilenet(mobilenet: nn.Module, config: TSMConfig) -> None:
    for block in list(mobilenet.modules()):
        is_inverted_residual = hasattr(block, "conv_pwl") and getattr(block, "has_skip", False)
        if is_inverted_residual:
            shift = TemporalShift(config.num_segments, config.shift_div, config.online)
            shift.attach_to(block.get_submodule("conv_pw"))
