"""The inputs of the training stages: their input specs, and the trained streams that they start from."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kinoray.console import print_warning
from kinoray.data.chunk_spec import ChunkSpec
from kinoray.data.dataset import Dataset
from kinoray.data.transforms import get_test_short_side
from kinoray.errors import format_truncated_list, require
from kinoray.models.base import ModelLoader, VideoModel
from kinoray.models.compatibility import check_dataset_compatible
from kinoray.models.location import is_mlflow_uri
from kinoray.models.two_stream.config import FAMILY, STREAM_INPUTS, StreamName, TwoStreamTrainConfig
from kinoray.models.two_stream.towers import FC_WIDTHS
from kinoray.storage import StoragePath

_WEIGHTS_FLAGS = {"spatial": "--weights", "temporal": "--temporal-weights"}


def create_input_spec(config: TwoStreamTrainConfig, stream_names: Sequence[StreamName]) -> ChunkSpec:
    """Return the input spec that `config` selects, with an input for each of `stream_names`."""
    return ChunkSpec(
        streams=[STREAM_INPUTS[stream_name] for stream_name in stream_names],
        num_chunks=config.num_chunks,
        sampling=config.sampling,
        strides=config.strides,
        crop_size=config.crop_size,
        short_side=get_test_short_side(config.crop_size),
        crop_jitter=config.crop_jitter,
        near_border=config.crop_places == "border",
        training_chunks=config.num_chunks,
        test_flips=config.flip and not config.flip_pairs,
    )


def create_stream_input_spec(config: TwoStreamTrainConfig, stream_name: StreamName) -> ChunkSpec:
    """Return the input spec that `config` selects for the stage in which `stream_name` trains alone."""
    input_spec = replace(create_input_spec(config, [stream_name]), training_chunks=config.stream_chunks)
    if config.get_tower_arch(stream_name) == "vgg16":  # as published, its crops also come from the center
        return replace(input_spec, near_border=False)
    return input_spec


def resolve_tower_arch(config: TwoStreamTrainConfig, stream_name: StreamName, open_model: ModelLoader) -> str:
    """Return the architecture that the tower `stream_name` will have in a run with `config`.

    Raises `UserError` if its weights are unavailable. `open_model` opens a stream that the run reuses.
    """
    if location := config.get_trained_stream(stream_name):
        return _get_stream_arch(_open_stream(location, stream_name, config, open_model), stream_name)
    arch = config.get_tower_arch(stream_name)
    require(
        arch != "vggm" or config.get_tower_weights(stream_name) != "imagenet",
        f"There are no ImageNet weights for vggm to download. Set {_WEIGHTS_FLAGS[stream_name]} to a file or to none.",
    )
    return arch


def open_source_stream(
    config: TwoStreamTrainConfig, stream_name: StreamName, open_model: ModelLoader
) -> VideoModel | None:
    """Return the stream that `config` fine-tunes as `stream_name`, or None if its weights name no model or run."""
    weights = config.get_tower_weights(stream_name)
    if weights in ("imagenet", "none") or Path(weights).expanduser().is_file():
        return None
    location = weights
    if not is_mlflow_uri(weights):
        stage_directory = StoragePath.parse(weights) / stream_name
        if stage_directory.is_directory():
            location = stage_directory.uri

    source = _open_stream(location, stream_name, config, open_model)
    source_arch = _get_stream_arch(source, stream_name)
    expected_arch = config.get_tower_arch(stream_name)
    require(
        source_arch == expected_arch,
        f"{weights} is a {source_arch}, but the {stream_name} tower of this run is a {expected_arch}. "
        "Change --arch or --temporal-arch.",
    )
    return source


def open_trained_stream(
    location: str, stream_name: StreamName, config: TwoStreamTrainConfig, dataset: Dataset, open_model: ModelLoader
) -> VideoModel:
    """Return the stream at `location`, or raise `UserError` if it cannot be fused as `stream_name` on `dataset`."""
    stream = _open_stream(location, stream_name, config, open_model)
    require(
        stream.metadata.classes == dataset.manifest.classes,
        f"{location} has the classes {format_truncated_list(stream.metadata.classes)}, but the dataset has "
        f"{format_truncated_list(dataset.manifest.classes)}. "
        f"To fine-tune it, pass it as {_WEIGHTS_FLAGS[stream_name]}.",
    )
    check_dataset_compatible(stream, location, dataset)
    # With fingerprints, validation leaves out the stream's training videos instead.
    if stream.metadata.training_videos is None and stream.metadata.fold != config.fold:
        print_warning(
            f"{location} was trained on fold {stream.metadata.fold}, "
            f"so its training set contains many validation videos of fold {config.fold}."
        )
    return stream


def _open_stream(
    location: str, stream_name: StreamName, config: TwoStreamTrainConfig, open_model: ModelLoader
) -> VideoModel:
    stream = open_model(location)
    require(
        stream.family.name == FAMILY.name and list(stream.config.tower_archs) == [stream_name],
        f"{location} is not a {stream_name} stream. A fusion run stores that stream in RUN/{stream_name}. "
        "Note that --weights applies to both towers unless --temporal-weights is set.",
    )
    require(
        _get_stream_arch(stream, stream_name) not in FC_WIDTHS or stream.config.crop_size == config.crop_size,
        f"The fc6 layer of {location} requires --crop-size {stream.config.crop_size}, not {config.crop_size}.",
    )
    return stream


def _get_stream_arch(stream: VideoModel, stream_name: StreamName) -> str:
    return stream.config.tower_archs[stream_name]
