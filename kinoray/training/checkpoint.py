"""Checkpoints. Each is one safetensors file with everything that a run needs to resume exactly."""

import json
import struct
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from kinoray.errors import check_format_version
from kinoray.models.serialization import get_cpu_state_dict
from kinoray.storage import StoragePath

FORMAT_VERSION = 2  # adds the summaries and `excluded_train_count` to the state
RETAINED_CHECKPOINT_COUNT = 2

# The fields of `TrainState` that a checkpoint stores under another key.
_STORED_KEYS = {"best_sort_key": "best_rank", "plateau_count": "plateaus", "grad_scaler": "loss_scaler"}


@dataclass
class TrainState:
    """The progress of a run, apart from its tensors.

    Attributes:
        step: The number of completed optimizer steps.
        curves: All logged metrics, in order. Each point has the key "clips", the number of clips seen.
        last: The "epoch" and the metrics of the last validation.
        best: The same for the best validation.
        last_summary: The `ValidationResult.summary` of the last validation.
        best_summary: The same for the best validation.
        excluded_train_count: The number of training videos that those two validations left out.
        best_sort_key: The `ValidationResult.sort_key` of the best validation.
        validations_since_best: The counter for early stopping and for plateaus.
        plateau_count: The number of plateaus so far.
        grad_scaler: The state dict of the fp16 gradient scaler. It is empty at any other precision.
        finished: Whether the run has completed its last epoch or stopped early.
    """

    step: int = 0
    curves: list[dict[str, float]] = field(default_factory=list)
    last: dict[str, float] = field(default_factory=dict)
    best: dict[str, float] = field(default_factory=dict)
    last_summary: dict[str, Any] = field(default_factory=dict)
    best_summary: dict[str, Any] = field(default_factory=dict)
    excluded_train_count: int = 0
    best_sort_key: list[float] = field(default_factory=list)
    validations_since_best: int = 0
    plateau_count: int = 0
    grad_scaler: dict[str, Any] = field(default_factory=dict)
    finished: bool = False


class CheckpointStore:
    """The checkpoints of the run in `run_directory`."""

    def __init__(self, run_directory: StoragePath) -> None:
        self._directory = run_directory / "checkpoints"

    def save(
        self, state: TrainState, model: nn.Module | None = None, optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        """Write `state`, with the tensors of `model` and `optimizer` if given, and delete older checkpoints."""
        tensors = {}
        if model is not None and optimizer is not None:
            tensors = _collect_tensors(model, optimizer)
        stored_state = {_STORED_KEYS.get(name, name): value for name, value in asdict(state).items()}
        metadata = {"format_version": str(FORMAT_VERSION), "state": json.dumps(stored_state)}
        path = self._directory / f"step-{state.step:09}.safetensors"
        path.write_bytes(safetensors.torch.save(tensors, metadata))
        for old_path in self._list_paths()[:-RETAINED_CHECKPOINT_COUNT]:
            old_path.delete()

    def read_state(self) -> TrainState:
        """Return the state in the latest checkpoint, or that of a new run. No tensor is read."""
        paths = self._list_paths()
        if not paths:
            return TrainState()
        metadata = _read_metadata(paths[-1])
        check_format_version(int(metadata["format_version"]), FORMAT_VERSION, paths[-1])
        field_names = {key: name for name, key in _STORED_KEYS.items()}
        return TrainState(**{field_names.get(key, key): value for key, value in json.loads(metadata["state"]).items()})

    def restore(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> TrainState:
        """Load the latest checkpoint, if there is one, into `model` and `optimizer`, and return its state."""
        state = self.read_state()
        if state.step > 0:
            _load_tensors(safetensors.torch.load(self._list_paths()[-1].read_bytes()), model, optimizer)
        return state

    def _list_paths(self) -> list[StoragePath]:
        """Return the checkpoint files, oldest first."""
        return [self._directory / name for name in self._directory.list_names() if name.endswith(".safetensors")]


def _collect_tensors(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    tensors = {f"network/{name}": tensor for name, tensor in get_cpu_state_dict(model).items()}
    for parameter_name, parameter in model.named_parameters():
        for state_name, tensor in optimizer.state.get(parameter, {}).items():
            tensors[f"optimizer/{parameter_name}/{state_name}"] = tensor.cpu().contiguous()
    return tensors


def _load_tensors(tensors: dict[str, Tensor], model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """The inverse of `_collect_tensors`."""
    tensors_by_prefix: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        prefix, _, name = key.rpartition("/")
        tensors_by_prefix[prefix][name] = tensor
    model.load_state_dict(tensors_by_prefix["network"])
    for parameter_name, parameter in model.named_parameters():
        for state_name, tensor in tensors_by_prefix[f"optimizer/{parameter_name}"].items():
            if state_name == "step":
                restored = tensor.to(parameter.device)
            else:
                # A fused optimizer pairs elements by memory offset, so the state needs the parameter's layout.
                restored = torch.empty_like(parameter).copy_(tensor)
            optimizer.state[parameter][state_name] = restored


def _read_metadata(path: StoragePath) -> dict[str, str]:
    """A safetensors file starts with the length of its JSON header, followed by the header."""
    with path.open_random_access() as file:
        (header_length,) = struct.unpack("<Q", file.read(8))
        return json.loads(file.read(header_length))["__metadata__"]
