"""Checking that a dataset was preprocessed as a trained model expects."""

from dataclasses import asdict, replace

from kinoray.console import print_warning
from kinoray.data.dataset import Dataset
from kinoray.errors import format_changed_options, require
from kinoray.models.base import VideoModel


def check_dataset_compatible(model: VideoModel, model_name: str, dataset: Dataset) -> None:
    """Raise `UserError` if `dataset` lacks the frames or the flow that `model` reads, and warn of other differences.

    Messages refer to the model as `model_name`.
    """
    expected = model.metadata.frame_config
    actual = dataset.manifest.frame_config
    input_spec = model.get_input_spec()
    input_spec.check_dataset(dataset, expected.computed_flow_method)
    if "flow" in input_spec.streams:
        require(
            (actual.computed_flow_method, actual.fps) == (expected.computed_flow_method, expected.fps),
            f"{model_name} was trained on {expected.flow} flow with --fps {expected.fps}, but {dataset.directory} has "
            f"{actual.flow} flow with --fps {actual.fps}. Preprocess the videos into another --out, with the "
            "model's options.",
        )
    changes = format_changed_options(asdict(replace(expected, flow=actual.flow)), asdict(actual))
    if changes:
        print_warning(
            f"{dataset.directory} was preprocessed differently from the training data of {model_name}: {changes}. "
            "`kinoray predict` may give different scores."
        )
