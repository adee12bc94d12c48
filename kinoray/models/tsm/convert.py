"""Reading checkpoints of the published TSM code (mit-han-lab/temporal-shift-module).

This is the only module that knows their state-dict keys and file names.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from kinoray.errors import UserError, format_option_name, require
from kinoray.models.importing import FROM_FILE_NAME, FROM_FLAG, FROM_WEIGHTS, ImportConfig
from kinoray.models.weights import RenameRule, StateDict, rename_keys

# By the number of blocks in each stage, and whether they are bottleneck blocks.
_RESNET_NAMES: dict[tuple[tuple[int, ...], bool], str] = {
    ((2, 2, 2, 2), False): "resnet18",
    ((3, 4, 6, 3), False): "resnet34",
    ((3, 4, 6, 3), True): "resnet50",
    ((3, 4, 23, 3), True): "resnet101",
    ((3, 8, 36, 3), True): "resnet152",
}
_MODALITIES = {3: "RGB", 10: "Flow", 15: "RGBDiff"}  # by the number of input channels
_NON_LOCAL_LAYERS = {"theta": "query", "phi.0": "key", "g.0": "value", "W.0": "output", "W.1": "norm"}
_RENAME_RULES: tuple[RenameRule, ...] = (
    (r"^(new_fc|base_model\.(fc|classifier))\.", "head."),  # without dropout, the head stays in the backbone
    (r"\.(net|block)(?=\.)", ""),  # the wrapper modules of shifts, temporal pooling and non-local blocks
    (
        r"\.(\d+)\.nl\.(theta|phi\.0|g\.0|W\.[01])\.",
        lambda match: f".non_local{match[1]}.{_NON_LOCAL_LAYERS[match[2]]}.",
    ),
    (r"^base_model\.", "backbone."),
)
_RESNET_STEM_KEY = "backbone.conv1.weight"
_MOBILENET_STEM_KEY = "backbone.features.0.0.weight"


def is_published_checkpoint(state_dict: StateDict) -> bool:
    """Return whether `state_dict` has the keys of the published code."""
    return any(key.startswith("base_model.") for key in state_dict)


def infer_options_from_weights(state_dict: StateDict, path: Path) -> dict[str, Any]:
    """Return the `TSMConfig` fields that the keys and shapes of `state_dict`, which was read from `path`, determine."""
    renamed = rename_keys(state_dict, _RENAME_RULES, path)
    require("head.weight" in renamed, f"{path} has no weights for the classification head.")
    stem_kernel = renamed.get(_RESNET_STEM_KEY, renamed.get(_MOBILENET_STEM_KEY))
    if stem_kernel is None or stem_kernel.shape[1] not in _MODALITIES:
        raise UserError(f"{path} contains neither a ResNet nor a MobileNetV2 for RGB, Flow or RGBDiff input.")

    def has_key(pattern: str) -> bool:
        return any(re.search(pattern, key) for key in state_dict)

    has_residual_shift = has_key(r"\.(conv1|conv\.0)\.net\.")
    has_block_shift = has_key(r"layer\d\.(net\.)?\d+\.(block\.)?net\.")
    return {
        "arch": "mobilenetv2_100" if _MOBILENET_STEM_KEY in renamed else _infer_resnet_name(renamed, path),
        "num_classes": len(renamed["head.weight"]),
        "modality": _MODALITIES[stem_kernel.shape[1]],
        "shift": has_residual_shift or has_block_shift,
        "shift_place": "block" if has_block_shift else "blockres",
        "non_local": has_key(r"\.nl\."),
        "temporal_pool": has_key(r"layer2\.net\."),
        "dropout": 0.5 if "new_fc.weight" in state_dict else 0.0,
    }


def infer_options_from_path(path: Path) -> dict[str, Any]:
    """Return the options that only the name of the checkpoint file `path`, or of its directory, records."""
    for name in (path.name, path.absolute().parent.name):
        if segments_match := re.search(r"_segment(\d+)", name):
            options = {"num_segments": int(segments_match[1]), "sampling": "dense" if "_dense" in name else "sparse"}
            if shift_match := re.search(r"_shift(\d+)_block", name):
                options["shift_div"] = int(shift_match[1])
            return options
    return {}


def infer_import_options(state_dict: StateDict, path: Path, flags: ImportConfig) -> dict[str, tuple[Any, str]]:
    """Return the value and the source of "sampling" and of the `TSMConfig` fields, for `kinoray import`.

    `flags` override the name of `path`. Raises `UserError` if no source gives a required option.
    """
    flag_values = {
        "num_segments": flags.num_segments,
        "shift_div": flags.shift_div,
        "sampling": flags.sampling,
        "online": flags.online or None,
    }
    weight_values = infer_options_from_weights(state_dict, path)
    values_by_source = {
        FROM_WEIGHTS: weight_values,
        FROM_FILE_NAME: infer_options_from_path(path),
        FROM_FLAG: {name: value for name, value in flag_values.items() if value is not None},
    }
    options = {name: (value, source) for source, values in values_by_source.items() for name, value in values.items()}

    typical_values = {"num_segments": 8, "sampling": "sparse"}
    if weight_values["shift"]:
        typical_values["shift_div"] = 8
    missing_flags = [
        f"{format_option_name(name)} {value}" for name, value in typical_values.items() if name not in options
    ]
    require(
        not missing_flags,
        f"Neither the weights nor the name of {path} record all of its training options. "
        f"Add these flags, shown with their typical values: {' '.join(missing_flags)}",
    )
    return options


def convert_state_dict(state_dict: StateDict, model_keys: Iterable[str], path: Path) -> dict[str, Tensor]:
    """Return the published `state_dict`, which was read from `path`, in kinoray's format.

    `model_keys` are the state-dict keys of the model to load it into.
    """
    converted = rename_keys(state_dict, _RENAME_RULES, path)
    if _MOBILENET_STEM_KEY in converted:  # timm's MobileNetV2 has the same layers in the same order, with other names
        converted = _rename_by_layer_order(converted, model_keys)
    # The published non-local blocks use 1×1×1 convolutions.
    return {key: tensor[:, :, 0] if tensor.ndim == 5 else tensor for key, tensor in converted.items()}


def _infer_resnet_name(state_dict: StateDict, path: Path) -> str:
    matches = (re.match(r"backbone\.layer(\d)\.(\d+)\.", key) for key in state_dict)
    blocks = {(int(match[1]), int(match[2])) for match in matches if match}
    depths = tuple(sum(block_stage == stage for block_stage, _ in blocks) for stage in (1, 2, 3, 4))
    has_bottlenecks = any(".conv3." in key for key in state_dict)
    arch = _RESNET_NAMES.get((depths, has_bottlenecks))
    if arch is None:
        raise UserError(f"{path} has stages of {depths} blocks, which matches no supported ResNet.")

    kernel = state_dict.get("backbone.layer1.0.conv2.weight")
    if kernel is None or kernel.shape[0] <= kernel.shape[1]:
        return arch
    out_channels, group_width = kernel.shape[:2]
    return f"{arch.replace('resnet', 'resnext')}_{out_channels // group_width}x{group_width}d"


def _rename_by_layer_order(state_dict: StateDict, model_keys: Iterable[str]) -> dict[str, Tensor]:
    published_layers = _list_backbone_layers(state_dict)
    published_layers.sort(key=lambda layer: [int(index) for index in re.findall(r"\d+", layer)])
    new_names = dict(zip(published_layers, _list_backbone_layers(model_keys), strict=False))
    renamed = {}
    for key, tensor in state_dict.items():
        layer, _, attribute = key.rpartition(".")
        renamed[f"{new_names.get(layer, layer)}.{attribute}"] = tensor
    return renamed


def _list_backbone_layers(keys: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(key.rpartition(".")[0] for key in keys if key.startswith("backbone.")))
