"""Reading, renaming and loading state dicts: ImageNet weights, checkpoint files and the weights of other models."""

import logging
import pickle
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from torch import Tensor, nn

from kinoray.errors import UserError, format_truncated_list, require
from kinoray.storage import StoragePath

type StateDict = Mapping[str, Tensor]
type RenameRule = tuple[str, str | Callable[[re.Match[str]], str]]  # the pattern and the replacement for `re.sub`

_DESERIALIZATION_ERRORS = (
    pickle.UnpicklingError,
    RuntimeError,
    EOFError,
    LookupError,
    ValueError,
    safetensors.SafetensorError,
)


def resolve_imagenet_name(arch: str) -> str:
    """Return the timm name of the ImageNet weights for the architecture `arch`.

    If `arch` has no pretrained tag, torchvision's weights are preferred, because the papers start from them.
    """
    available_names = timm.list_pretrained(f"{arch.partition('.')[0]}.*")
    require(
        "." not in arch or arch in available_names,
        f"--arch {arch}: timm has no weights of that name. "
        f"Available weights: {format_truncated_list(available_names, 8) or 'none'}.",
    )
    torchvision_name = f"{arch}.tv_in1k"
    return torchvision_name if torchvision_name in available_names else arch


def download_imagenet_weights(name: str) -> StateDict:
    """Return the state dict of the pretrained timm model `name`, from the Hugging Face cache if it is there."""
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return timm.create_model(name, pretrained=True).state_dict()
    except Exception as error:  # The hub, its HTTP client and timm share no exception type.
        reason = str(error).partition(".")[0]
        raise UserError(
            f"Cannot download ImageNet weights for {name} from huggingface.co ({reason}). "
            "Run once with network access, pass --weights FILE, or train from scratch with --weights none."
        ) from error


def read_image_weights(weights: str, arch: str) -> StateDict:
    """Return the state dict of the image model `arch` that `weights` selects: "imagenet" or the path of a file."""
    if weights == "imagenet":
        return download_imagenet_weights(resolve_imagenet_name(arch))
    return read_state_dict(Path(weights).expanduser())


def read_state_dict(path: Path) -> StateDict:
    """Return the state dict in the safetensors or torch file at `path`, without executing any code in the file.

    The `state_dict` wrapper of training checkpoints and the `module.` prefix of DataParallel are removed.
    """
    checkpoint = _read_checkpoint(path)
    state_dict = checkpoint.get("state_dict", checkpoint)
    require(isinstance(state_dict, dict), f"{path} does not contain a state dict.")
    for key, tensor in state_dict.items():
        require(isinstance(key, str) and isinstance(tensor, Tensor), f"{path}: the value of {key} is not a tensor.")
    return {key.removeprefix("module."): tensor for key, tensor in state_dict.items()}


def _read_checkpoint(path: Path) -> dict[str, Any]:
    require(StoragePath.parse(path).is_file(), f"The weights file {path} does not exist.")
    message = f"{path} is corrupt or does not contain a state dict."
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except _DESERIALIZATION_ERRORS as error:
        raise UserError(message) from error
    require(isinstance(checkpoint, dict), message)
    return checkpoint


def rename_keys(state_dict: StateDict, rules: Sequence[RenameRule], source: object) -> dict[str, Tensor]:
    """Return `state_dict` with `rules` applied in order to every key. `source` names its origin in errors."""
    renamed = {}
    for key, tensor in state_dict.items():
        for pattern, replacement in rules:
            key = re.sub(pattern, replacement, key)
        require(key not in renamed, f"{source} has two tensors that both map to the key {key}.")
        renamed[key] = tensor
    return renamed


def load_state_dict_strict(
    module: nn.Module,
    state_dict: StateDict,
    source: object,
    *,
    allow_missing: Collection[str] = (),
    allow_unexpected: Collection[str] = (),
) -> None:
    """Load a state dict whose keys and shapes must match those of a module.

    Args:
        module: The module to load into.
        state_dict: The tensors to load.
        source: The file or option that `state_dict` came from, for the error message.
        allow_missing: A key of `module` that contains one of these substrings may be missing, and then keeps
            its current value.
        allow_unexpected: A key of `state_dict` that starts with one of these prefixes may be absent from `module`.

    Raises:
        UserError: If any other key is missing or unexpected, or if a shape differs.
    """
    current = module.state_dict()
    optional_substrings = ("num_batches_tracked", *allow_missing)  # Old torch versions saved no batch counters.
    missing_keys = [
        key for key in current if key not in state_dict and not any(part in key for part in optional_substrings)
    ]
    unexpected_keys = [key for key in state_dict if key not in current and not key.startswith(tuple(allow_unexpected))]
    matched = {key: state_dict[key] for key in current if key in state_dict}
    mismatched_keys = [key for key, tensor in matched.items() if tensor.shape != current[key].shape]

    problems = [
        f"{description}: {format_truncated_list(keys)}."
        for description, keys in (
            ("Missing keys", missing_keys),
            ("Unexpected keys", unexpected_keys),
            ("Shape mismatch", mismatched_keys),
        )
        if keys
    ]
    require(not problems, f"{source} does not match the model architecture. {' '.join(problems)}")
    module.load_state_dict(current | matched)


def adapt_input_channels(state_dict: StateDict, key: str, channel_count: int) -> StateDict:
    """Return `state_dict` with the 2-D convolution kernel at `key` adapted to `channel_count` input channels.

    The new kernel repeats the mean of the old kernel over its input channels.
    """
    kernel = state_dict.get(key)
    if kernel is None or kernel.ndim != 4 or kernel.shape[1] == channel_count:
        return state_dict
    return {**state_dict, key: kernel.mean(1, keepdim=True).expand(-1, channel_count, -1, -1)}
