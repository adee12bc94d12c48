"""`ClipDataset`: a kinoray dataset as a torch `Dataset`, for custom training loops."""

import os
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kinoray.console import print_info
from kinoray.data.clip_spec import ClipSpec
from kinoray.data.dataset import Dataset, StoredVideo
from kinoray.data.gaze import get_fixated_frames
from kinoray.data.input_spec import ClassifierInputSpec
from kinoray.data.sampling import Indices, SamplingProtocol
from kinoray.data.window_spec import WindowSpec
from kinoray.errors import require
from kinoray.loading import open_model
from kinoray.models.base import ModelMetadata, require_classifier, require_saliency_model
from kinoray.models.compatibility import check_dataset_compatible
from kinoray.tasks.classification import align_labels, get_labeled_videos
from kinoray.tasks.holdout import TrainingVideos, select_holdout
from kinoray.tasks.saliency import check_gaze, render_sample


class ClipDataset(torch.utils.data.Dataset[tuple[Tensor, ...]]):
    """A map-style dataset whose items are a model's uint8 inputs (time, height, width, channels) and then a target.

    For classification, there is an item for each labeled video. The target is an index into `classes`, or a multi-hot
    vector if any video has several labels. In the train split, every access samples new frames and a new crop with
    torch's random number generator, without horizontal flips. Other splits give the middle test clip.

    For a saliency model, there is an item for each frame with fixations. The target is its map, from 0 to 1.

    Args:
        folder: The dataset directory.
        split: "train", "val" or "test".
        like: A model directory, a run directory or an MLflow URI. The inputs, classes and fold are then that model's,
            and the val and test splits leave out its training videos, as `kinoray evaluate` does.
        fold: The fold that defines the split. Defaults to the fold that `like` was trained on, or else 1.
        num_segments: The number of RGB frames in a clip, without `like`.
        crop_size: The height and width of a clip, without `like`.

    Attributes:
        classes: The class names, in the order that the targets refer to.

    Raises:
        UserError: If the split has no labels or gaze, if `like` was trained on all of its videos, or if the dataset
            lacks the frames or flow for these inputs.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        split: str = "train",
        *,
        like: str | os.PathLike[str] | None = None,
        fold: int | None = None,
        num_segments: int = 8,
        crop_size: int = 224,
    ) -> None:
        dataset = Dataset(folder)
        self.classes: list[str] = dataset.manifest.classes
        self._samples: _ClassificationSamples | _SaliencySamples
        if not like:
            sampling: SamplingProtocol = "dense" if dataset.manifest.sampling == "dense" else "sparse"
            clip_spec = ClipSpec.from_crop_size(crop_size, "RGB", sampling, num_segments)
            clip_spec.check_dataset(dataset)
            self._samples = _ClassificationSamples(dataset, split, fold or 1, clip_spec)
            return

        model_location = os.fspath(like)
        model = open_model(model_location)
        check_dataset_compatible(model, model_location, dataset)
        fold = fold or (model.metadata.fold if dataset.manifest.fold_count > 1 else 1)
        if model.task.name == "saliency":
            window_spec = require_saliency_model(model, model_location).get_input_spec()
            self._samples = _SaliencySamples(dataset, split, fold, window_spec, model.metadata.training_videos)
        else:
            spec = require_classifier(model, model_location).get_input_spec()
            self.classes = model.metadata.classes
            self._samples = _ClassificationSamples(dataset, split, fold, spec, model.metadata)

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        return self._samples[index]


class _ClassificationSamples:
    """One sample for each labeled video. Targets refer to the classes of `metadata`, or else to the dataset's."""

    def __init__(
        self, dataset: Dataset, split: str, fold: int, spec: ClassifierInputSpec, metadata: ModelMetadata | None = None
    ) -> None:
        self._dataset = dataset
        self._spec = spec
        self._is_training = split == "train"
        self._video_indices, labels = get_labeled_videos(dataset, split, fold)
        require(len(labels), f"{dataset.directory} has no labeled videos in the {split} split.")
        if metadata is not None:
            is_kept = _exclude_training_videos(dataset, split, fold, self._video_indices, metadata.training_videos)
            self._video_indices = self._video_indices[is_kept]
            labels = align_labels(labels[is_kept], dataset.manifest.classes, metadata.classes)
        is_multi_label = any(len(video_labels) > 1 for video_labels in dataset.index["labels"].to_pylist())
        self._targets = torch.from_numpy(labels.astype(np.float32) if is_multi_label else labels.argmax(axis=1))

    def __len__(self) -> int:
        return len(self._video_indices)

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        video = self._dataset[int(self._video_indices[index])]
        arrays = self._render_train_view(video) if self._is_training else self._render_middle_test_view(video)
        inputs = [torch.from_numpy(views[0]) for views in arrays.values()]
        return (*inputs, self._targets[index])

    def _render_train_view(self, video: StoredVideo) -> Mapping[str, NDArray[np.uint8]]:
        rng = np.random.default_rng(int(torch.randint(2**62, ())))  # DataLoader seeds torch differently in each worker
        has_all_frames = self._dataset.manifest.has_all_frames
        view = self._spec.sample_train_view(video, rng, flip=False, has_all_frames=has_all_frames)
        arrays = {name: np.empty((1, *shape), np.uint8) for name, shape in self._spec.input_shapes.items()}
        self._spec.render_views(video, [view], arrays)
        return arrays

    def _render_middle_test_view(self, video: StoredVideo) -> Mapping[str, NDArray[np.uint8]]:
        views = self._spec.get_test_views(video)
        return self._spec.render_test_views(video, [views[len(views) // 2]])


class _SaliencySamples:
    """One sample for each frame with fixations."""

    def __init__(
        self, dataset: Dataset, split: str, fold: int, spec: WindowSpec, training_videos: TrainingVideos | None
    ) -> None:
        check_gaze(dataset, split, fold)
        self._dataset = dataset
        self._spec = spec
        video_indices = dataset.get_gaze_indices(split, fold)
        video_indices = video_indices[_exclude_training_videos(dataset, split, fold, video_indices, training_videos)]
        fixated_frames = [get_fixated_frames(dataset[video_index]) for video_index in video_indices]
        self._video_indices = np.repeat(video_indices, [len(frames) for frames in fixated_frames])
        self._frame_indices = np.concatenate(fixated_frames)

    def __len__(self) -> int:
        return len(self._video_indices)

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        video = self._dataset[int(self._video_indices[index])]
        window = np.empty(self._spec.window_shape, np.uint8)
        saliency_map = render_sample(video, int(self._frame_indices[index]), window)
        return torch.from_numpy(window), torch.from_numpy(saliency_map / 255)


def _exclude_training_videos(
    dataset: Dataset, split: str, fold: int, video_indices: Indices, training_videos: TrainingVideos | None
) -> NDArray[np.bool_]:
    """Return the mask of the `video_indices` that `select_holdout` keeps, and print its notes if it excludes any."""
    if training_videos is None or split == "train":  # `select_holdout` may read frames of every video to find groups
        return np.ones(len(video_indices), bool)
    holdout = select_holdout(dataset, split, fold, video_indices, [training_videos])
    if holdout.excluded_train_count:
        print_info(" ".join(holdout.notes))
    return holdout.is_kept
