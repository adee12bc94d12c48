"""Converting the state dicts of image models and of trained streams into those of a two-stream model."""

import timm
import torch
from torch import Tensor

from kinoray.errors import UserError, require
from kinoray.models.two_stream.config import TwoStreamConfig
from kinoray.models.two_stream.fusion import widen_kernel
from kinoray.models.weights import StateDict, adapt_input_channels


def remove_head(state_dict: StateDict) -> dict[str, Tensor]:
    """Return the two-stream `state_dict` without the classification heads."""
    return {key: tensor for key, tensor in state_dict.items() if ".fc8." not in key}


def convert_image_weights(image_weights: StateDict, arch: str, target: StateDict, source: str) -> dict[str, Tensor]:
    """Map the layers of an image model onto those of a single stream by their order, regardless of their names.

    Args:
        image_weights: The state dict of the image model. Its head, if it has one, is ignored.
        arch: The architecture of the stream's tower.
        target: The state dict of the stream.
        source: The origin of `image_weights`, for error messages.

    Returns:
        `target`, with all weights but the head's replaced.
    """
    source_layers = _group_by_layer(_restore_timm_order(image_weights, arch))
    target_layers = _group_by_layer(remove_head(target))
    require(
        len(source_layers) - len(target_layers) in (0, 1),
        f"{source} does not match a {arch} tower: it has {len(source_layers)} layers, "
        f"but the tower has {len(target_layers) + 1}.",
    )

    converted = dict(target)
    for layer_index, (source_name, target_name) in enumerate(zip(source_layers, target_layers, strict=False)):
        source_layer: StateDict = source_layers[source_name]
        target_layer = target_layers[target_name]
        if layer_index == 0:
            source_layer = adapt_input_channels(source_layer, "weight", target_layer["weight"].shape[1])
        for attribute, expected in target_layer.items():
            tensor = source_layer.get(attribute)
            if tensor is not None and tensor.ndim == 2 and tensor.numel() == expected.numel():
                tensor = tensor.view(expected.shape)  # a fully connected layer becomes a convolution
            if tensor is None or tensor.shape != expected.shape:
                message = f"{source} does not match a {arch} tower at {source_name}.{attribute}."
                if ".fc6." in target_name:
                    message += " ImageNet weights for fc6 need --crop-size 224."
                raise UserError(message)
            converted[f"{target_name}.{attribute}"] = tensor
    return converted


def merge_stream_weights(
    spatial: StateDict, temporal: StateDict, target: StateDict, config: TwoStreamConfig
) -> dict[str, Tensor]:
    """Return the state dict `target` of a fused model, with the weights of the `spatial` and `temporal` streams.

    A kernel that now reads a concatenation is widened, unless `config` asks for random initialization.
    """
    trained = {**spatial, **temporal}
    if config.fusion == "bilinear":  # the SVM is a new head
        trained = remove_head(trained)
    merged = dict(target)
    for key in target.keys() & trained.keys():
        if target[key].shape == trained[key].shape:
            merged[key] = trained[key]
        elif config.identity_start:
            merged[key] = widen_kernel(trained[key], target[key].shape[1] - trained[key].shape[1])
    return merged


def _restore_timm_order(state_dict: StateDict, arch: str) -> StateDict:
    """Sort `state_dict` by layer if it has timm's keys. A safetensors file sorts them alphabetically."""
    if not timm.is_model(arch):
        return state_dict
    with torch.device("meta"):
        timm_keys = list(timm.create_model(arch).state_dict())
    if not set(state_dict) <= set(timm_keys):
        return state_dict
    return {key: state_dict[key] for key in timm_keys if key in state_dict}


def _group_by_layer(state_dict: StateDict) -> dict[str, dict[str, Tensor]]:
    layers: dict[str, dict[str, Tensor]] = {}
    for key, tensor in state_dict.items():
        layer_name, _, attribute = key.rpartition(".")
        if attribute != "num_batches_tracked":
            layers.setdefault(layer_name, {})[attribute] = tensor
    return layers
