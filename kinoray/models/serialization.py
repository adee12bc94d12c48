"""The model directory.

config.json rebuilds a model, model.safetensors holds its weights, and training_videos.arrow holds the fingerprints of
its training videos.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.torch
from torch import Tensor, nn

from kinoray.data.descriptors import FINGERPRINT_VERSION
from kinoray.data.writer import write_table
from kinoray.errors import UserError, check_format_version, require
from kinoray.models.base import ModelMetadata, VideoModel
from kinoray.models.location import CONFIG_FILE, TRAINING_VIDEOS_FILE, WEIGHTS_FILE
from kinoray.models.registry import get_model_class, list_families
from kinoray.models.weights import load_state_dict_strict
from kinoray.storage import StoragePath
from kinoray.tasks.holdout import TrainingVideos
from kinoray.video.frame_config import FrameConfig

FORMAT_VERSION = 1

# Architecture fields that config.json stores under another key.
_STORED_KEYS = {"std": "deviation"}
_LABEL_KEYS = ("classes", "multi_label", "flip_pairs")


def write_model(directory: StoragePath, model: VideoModel) -> None:
    """Write `model` into `directory`. The config is written last, because it marks the directory as a model."""
    write_training_videos(directory, model.metadata.training_videos)
    (directory / WEIGHTS_FILE).write_bytes(safetensors.torch.save(get_cpu_state_dict(model)))
    (directory / CONFIG_FILE).write_json(serialize_config(model))


def read_model(directory: StoragePath) -> VideoModel:
    """Return the model in `directory`, on the CPU and in eval mode. Raises `UserError` if it cannot be read."""
    stored = (directory / CONFIG_FILE).read_json()
    require(isinstance(stored, dict) and "family" in stored, f"{directory} is not a kinoray model.")
    check_format_version(stored.get("format_version"), FORMAT_VERSION, directory)
    family = list_families().get(str(stored["family"]))
    if family is None:
        raise UserError(f"{directory} holds a model of the unknown family {stored['family']}. Upgrade kinoray.")
    weights_path = directory / WEIGHTS_FILE
    try:
        model = _build_model(get_model_class(family), stored)
        load_state_dict_strict(model, safetensors.torch.load(weights_path.read_bytes()), weights_path)
    except (KeyError, TypeError, AttributeError, FileNotFoundError, safetensors.SafetensorError) as error:
        raise UserError(f"The model in {directory} is corrupt: {error!r}") from error
    model.metadata = replace(model.metadata, training_videos=read_training_videos(directory))
    return model.eval()


def write_training_videos(directory: StoragePath, training_videos: TrainingVideos | None) -> None:
    """Write `training_videos` into the model directory `directory`. With None, delete those of an earlier model."""
    path = directory / TRAINING_VIDEOS_FILE
    if training_videos is None:
        if path.is_file():
            path.delete()
        return
    video_count, byte_count = training_videos.fingerprints.shape
    buffer = pa.py_buffer(training_videos.fingerprints.tobytes())
    column = pa.Array.from_buffers(pa.binary(byte_count), video_count, [None, buffer])
    metadata = {"fingerprint_version": str(FINGERPRINT_VERSION), "complete": json.dumps(training_videos.is_complete)}
    write_table(path, pa.table({"fingerprint": column}, metadata=metadata))


def read_training_videos(directory: StoragePath) -> TrainingVideos | None:
    """Return the training videos of the model in `directory`, or None if it has no fingerprints of this version.

    Raises:
        UserError: If their file is corrupt.
    """
    path = directory / TRAINING_VIDEOS_FILE
    if not path.is_file():
        return None
    try:
        table = pa.ipc.open_file(path.read_bytes()).read_all()
        metadata = table.schema.metadata
        if int(metadata[b"fingerprint_version"]) != FINGERPRINT_VERSION:
            return None
        column = table["fingerprint"]
        fingerprints = np.frombuffer(b"".join(column.to_pylist()), np.uint8)
        return TrainingVideos(
            fingerprints.reshape(len(column), column.type.byte_width), is_complete=json.loads(metadata[b"complete"])
        )
    except (KeyError, TypeError, ValueError, OSError) as error:
        raise UserError(
            f"{path} is corrupt: {error!r}. Restore it, or delete it to use the model without fingerprints."
        ) from error


def serialize_config(model: VideoModel) -> dict[str, Any]:
    """Return the content of config.json for `model`."""
    stored = {
        "format_version": FORMAT_VERSION,
        "family": model.family.name,
        "network": _rename_keys(asdict(model.config), _STORED_KEYS),
        "pixels": asdict(model.metadata.frame_config),
    }
    if model.input_spec_class:
        input_spec: Any = model.get_input_spec()
        stored["clips"] = asdict(input_spec)
    if model.metadata.classes:
        stored |= {key: getattr(model.metadata, key) for key in _LABEL_KEYS}
    stored["fold"] = model.metadata.fold
    return stored


def get_cpu_state_dict(module: nn.Module) -> dict[str, Tensor]:
    """Return the state dict of `module` as contiguous CPU tensors. safetensors rejects channels-last ones."""
    return {name: tensor.cpu().contiguous() for name, tensor in module.state_dict().items()}


def _build_model(model_class: type[VideoModel], stored: Mapping[str, Any]) -> VideoModel:
    """The inverse of `serialize_config`."""
    field_names = {key: name for name, key in _STORED_KEYS.items()}
    config = model_class.config_class(**_rename_keys(stored["network"], field_names))
    input_spec: Any = model_class.input_spec_class(**stored["clips"]) if model_class.input_spec_class else None
    labels = {key: stored[key] for key in _LABEL_KEYS if key in stored}
    metadata = ModelMetadata(FrameConfig(**stored["pixels"]), fold=stored.get("fold", 1), **labels)
    return model_class(config, input_spec, metadata)


def _rename_keys(values: Mapping[str, Any], new_keys: Mapping[str, str]) -> dict[str, Any]:
    return {new_keys.get(key, key): value for key, value in values.items()}
