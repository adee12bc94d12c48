"""Which videos an evaluation scores, and how they relate to the training of its models."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kinoray.console import print_warning
from kinoray.data.dataset import Dataset
from kinoray.data.descriptors import read_fingerprints
from kinoray.data.matching import match_fingerprints
from kinoray.inference.evaluation.config import EvaluateConfig
from kinoray.models.base import VideoModel
from kinoray.models.location import is_mlflow_uri
from kinoray.storage import StoragePath
from kinoray.tasks.holdout import Holdout
from kinoray.tracking.evaluations import get_run_directory
from kinoray.tracking.run_record import read_run_record
from kinoray.training.trainer import LAST_MODEL_DIRECTORY

MAX_COMPARED_TRAIN_VIDEOS = 50


def select_fold(requested_fold: int | None, models: Sequence[VideoModel], dataset: Dataset) -> int:
    """Return the fold to evaluate, and warn if a model without fingerprints was trained on a different one."""
    if dataset.manifest.fold_count == 1:
        return 1 if requested_fold is None else requested_fold
    fold = min(model.metadata.fold for model in models) if requested_fold is None else requested_fold
    for model in models:
        if model.metadata.fold != fold and model.metadata.training_videos is None:
            print_warning(
                f"Evaluating fold {fold} with a model that was trained on fold {model.metadata.fold}, "
                "whose training set includes many of these videos."
            )
            break
    return fold


def describe_fold(fold: int, models: Sequence[VideoModel], dataset: Dataset) -> list[str]:
    """Return the word for `fold` in the name of the test protocol, or no word if `models` were trained on that fold."""
    if dataset.manifest.fold_count > 1 and any(model.metadata.fold != fold for model in models):
        return [f"fold-{fold}"]
    return []


def add_holdout_keys(
    summary: dict[str, Any],
    holdout: Holdout,
    config: EvaluateConfig,
    models: Sequence[VideoModel],
    dataset: Dataset,
    fold: int,
) -> dict[str, Any]:
    """Return `summary` with the `--json` keys and the "notes" that say how independent of `models` its videos are."""
    notes = [*summary["notes"], *holdout.notes]
    is_selection_split = config.split == "val" and any(
        _was_selected_on_val(location, model, dataset, fold)
        for location, model in zip(config.models, models, strict=True)
    )
    if is_selection_split:
        note = "The best checkpoint was selected on this split, so the score is optimistic."
        if len(dataset.get_split_indices("test", fold)):
            note += " --split test gives an independent score."
        notes.append(note)
    return summary | {
        "excluded_train_videos": holdout.excluded_train_count,
        "is_selection_split": is_selection_split,
        "notes": notes,
    }


def _was_selected_on_val(location: str, model: VideoModel, dataset: Dataset, fold: int) -> bool:
    """Return whether `model`, opened from `location`, is the best model of a run on `fold` of `dataset`."""
    if not is_mlflow_uri(location):
        path = StoragePath.parse(location)
        run_directory = get_run_directory(path)
        if run_directory != path and path.name == LAST_MODEL_DIRECTORY:
            return False
        record = read_run_record(run_directory)
        if record and dataset.get_version_path(record.data_digest).is_file():
            return model.metadata.fold == fold

    # The model or the dataset may be a copy, so the train split is compared with the model's training videos.
    training_videos = model.metadata.training_videos
    train_indices = dataset.get_split_indices("train", fold)
    if training_videos is None or len(train_indices) == 0:
        return False
    sample_indices = np.random.default_rng(0).permutation(train_indices)[:MAX_COMPARED_TRAIN_VIDEOS]
    is_trained = match_fingerprints(read_fingerprints(dataset, sample_indices), training_videos.fingerprints)
    return bool(is_trained.mean() > 0.5)
