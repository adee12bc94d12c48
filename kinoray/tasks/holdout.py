"""Which videos a score may count: those of a split that the model was not trained on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from kinoray.data.dataset import Dataset
from kinoray.data.descriptors import FINGERPRINT_BYTES, read_descriptors, read_fingerprints
from kinoray.data.matching import match_fingerprints
from kinoray.data.sampling import Indices
from kinoray.data.schema import KNOWN_SCENES_NOTE, ShardLocation
from kinoray.errors import pluralize, require
from kinoray.pipelines.groups import VideoGraph

Fingerprints = NDArray[np.uint8]  # (videos, FINGERPRINT_BYTES)


@dataclass(frozen=True, eq=False)
class TrainingVideos:
    """The videos that a model was trained on, including those of the models that it started from.

    Attributes:
        fingerprints: One row for each video.
        is_complete: False if the model started from one whose training videos are unknown.
    """

    fingerprints: Fingerprints
    is_complete: bool = True


@dataclass(frozen=True, kw_only=True, eq=False)
class Holdout:
    """The videos of a split that count in a score.

    Attributes:
        is_kept: For each candidate video, whether it counts.
        video_indices: The dataset indices of the kept videos.
        group_ids: For each kept video, the group that a confidence interval resamples it with.
        is_unshared: For each kept video, whether it has no group, scene or span in common with the train split.
        notes: Sentences that qualify the score, to be printed with it.
    """

    is_kept: NDArray[np.bool_]
    video_indices: Indices
    group_ids: Indices
    is_unshared: NDArray[np.bool_]
    notes: list[str]

    @property
    def excluded_train_count(self) -> int:
        """The number of candidate videos that are excluded because a model was trained on them."""
        return len(self.is_kept) - len(self.video_indices)


@dataclass(frozen=True)
class _DerivedColumns:
    """What is computed from the frames of a dataset version that kinoray 0.2.0 stored, with a row for each video."""

    fingerprints: Fingerprints
    group_ids: Indices


# Computing them reads frames of every video, and each stage of a run needs them several times.
_derived_columns: WeakKeyDictionary[Dataset, _DerivedColumns] = WeakKeyDictionary()


def merge_training_videos(training_videos: Iterable[TrainingVideos | None]) -> TrainingVideos:
    """Return the union of `training_videos`, sorted. None stands for a model whose training videos are unknown."""
    members = list(training_videos)
    arrays = [member.fingerprints for member in members if member]
    rows = np.concatenate([np.empty((0, FINGERPRINT_BYTES), np.uint8), *arrays])
    unique_rows = np.unique(rows.view(f"V{FINGERPRINT_BYTES}"))  # axis=0 would compare one column at a time
    return TrainingVideos(
        fingerprints=unique_rows.view(np.uint8).reshape(-1, FINGERPRINT_BYTES),
        is_complete=all(member and member.is_complete for member in members),
    )


def add_training_videos(training_videos: TrainingVideos, dataset: Dataset, video_indices: Indices) -> TrainingVideos:
    """Return the union of `training_videos` and the videos at `video_indices` in `dataset`."""
    return merge_training_videos([training_videos, TrainingVideos(_read_fingerprints(dataset, video_indices))])


def select_holdout(
    dataset: Dataset, split: str, fold: int, video_indices: Indices, training_videos: Sequence[TrainingVideos | None]
) -> Holdout:
    """Return those of `video_indices` that no model was trained on.

    Nothing is excluded from the train split. An official split is scored whole, even if it has copies of its own
    training videos, unless a model has seen some of its videos in other training data, such as another fold.

    Args:
        dataset: The dataset that is scored.
        split: The split that `video_indices` belong to.
        fold: The fold that defines the split, counted from 1.
        video_indices: The candidates, such as the labeled videos of the split. There may be none.
        training_videos: Those of each scored model, or None for a model without fingerprints.

    Raises:
        UserError: If every candidate is a training video.
    """
    train_indices = dataset.get_split_indices("train", fold)
    is_held_out = split != "train" and len(video_indices) > 0
    is_kept = np.ones(len(video_indices), bool)
    notes: list[str] = []
    if is_held_out:
        model_fingerprints = merge_training_videos(training_videos).fingerprints
        is_kept, notes = _exclude_training_videos(dataset, split, video_indices, train_indices, model_fingerprints)
        require(is_kept.any(), _describe_empty_holdout(dataset, split, fold, len(video_indices)))

    kept_indices = video_indices[is_kept]
    group_ids = dataset.get_group_ids()
    resampling_group_ids = dataset.get_resampling_group_ids()
    if group_ids is None or resampling_group_ids is None:
        group_ids = resampling_group_ids = _get_derived_columns(dataset).group_ids
    is_unshared = ~np.isin(group_ids[kept_indices], group_ids[train_indices])
    if is_held_out:
        notes += _describe_unknown_videos(training_videos) + _describe_shared_scenes(dataset, split, is_unshared)
    return Holdout(
        is_kept=is_kept,
        video_indices=kept_indices,
        group_ids=resampling_group_ids[kept_indices],
        is_unshared=is_unshared,
        notes=notes,
    )


def _exclude_training_videos(
    dataset: Dataset, split: str, video_indices: Indices, train_indices: Indices, model_fingerprints: Fingerprints
) -> tuple[NDArray[np.bool_], list[str]]:
    """Return the mask of the `video_indices` to score, and a note if any of them matches `model_fingerprints`."""
    keep_all = np.ones(len(video_indices), bool)
    if len(model_fingerprints) == 0:
        return keep_all, []
    fingerprints = _read_fingerprints(dataset, video_indices)
    is_trained = match_fingerprints(fingerprints, model_fingerprints)
    if not is_trained.any():
        return keep_all, []

    counts = f"{is_trained.sum():,} of {pluralize(len(video_indices), f'{split} video')}"
    if dataset.manifest.split_kind == "official":
        # The model's own fingerprints are tested, because a borderline copy may match at one frame size only.
        matched = model_fingerprints[match_fingerprints(model_fingerprints, fingerprints[is_trained])]
        if match_fingerprints(matched, _read_fingerprints(dataset, train_indices)).all():
            return keep_all, [f"The official split is scored whole, although its train split has copies of {counts}."]
    return ~is_trained, [f"The score leaves out {counts}, which the model has seen in training."]


def _describe_empty_holdout(dataset: Dataset, split: str, fold: int, video_count: int) -> str:
    if dataset.manifest.fold_count > 1:
        subject = f"{split} split of --fold {fold}"
        fix = "Use the --fold that the model was trained on, or a model that was trained on this fold."
    else:
        subject = f"{split} split"
        fix = f"Use a dataset whose {split} split has other videos."
    return (
        f"No video is left to score in the {subject} of {dataset.directory} ({pluralize(video_count, 'video')}): "
        f"each is a training video of the model or of one that it is fine-tuned from, or a copy of one. {fix}"
    )


def _describe_unknown_videos(training_videos: Sequence[TrainingVideos | None]) -> list[str]:
    """Return a note if any of the models with these `training_videos` may have been trained on other videos too."""
    subject = "The model" if len(training_videos) == 1 else "A model of the ensemble"
    if None in training_videos:
        return [
            f"{subject} has no fingerprints of its training videos, because it was imported or trained by another "
            "version of kinoray. The score may include such videos."
        ]
    if not all(member and member.is_complete for member in training_videos):
        return [
            f"{subject} started from a model that has no fingerprints of its training videos. "
            "The score may include such videos."
        ]
    return []


def _describe_shared_scenes(dataset: Dataset, split: str, is_unshared: NDArray[np.bool_]) -> list[str]:
    """Return a note if the score on `split` cannot show how a model performs on new scenes."""
    if dataset.manifest.has_known_scenes_only:
        return [KNOWN_SCENES_NOTE]
    if is_unshared.any() or dataset.manifest.split_kind == "official":
        return []
    return [
        f"The score holds for known scenes only: every {split} video shares a group, a scene or a source file with "
        "the train split."
    ]


def _read_fingerprints(dataset: Dataset, video_indices: Indices) -> Fingerprints:
    if dataset.get_group_ids() is None:
        return _get_derived_columns(dataset).fingerprints[video_indices]
    return read_fingerprints(dataset, video_indices)


def _get_derived_columns(dataset: Dataset) -> _DerivedColumns:
    """Return the fingerprints and the groups of a `dataset` version without groups, computing them on first use."""
    if dataset not in _derived_columns:
        locations = [ShardLocation.from_json(fields) for fields in dataset.index["rgb"].to_pylist()]
        descriptors = read_descriptors(dataset.directory, locations)
        graph = VideoGraph(
            video_ids=dataset.index["id"].to_pylist(),
            group_values=[()] * len(dataset),  # 0.2.0 did not store them
            checksums=[location.checksum for location in locations],
            descriptors=descriptors,
        )
        group_ids = graph.find_groups(is_member=np.ones(len(dataset), bool))
        _derived_columns[dataset] = _DerivedColumns(descriptors.fingerprints, group_ids)
    return _derived_columns[dataset]
