"""The Python API for trained models: `Predictor` and `load_model`."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

from kinoray.device import WorkerContext, get_default_device
from kinoray.errors import UserError, require
from kinoray.inference.prediction.classification import Prediction, classify_video, load_test_video
from kinoray.inference.prediction.config import MAX_WINDOW_SECONDS, MIN_WINDOW_SECONDS
from kinoray.inference.prediction.inputs import InputVideo, list_datasets, list_inputs
from kinoray.inference.prediction.results import TimelineSpan
from kinoray.inference.prediction.saliency import predict_saliency_maps
from kinoray.inference.prediction.timeline import merge_windows, predict_windows
from kinoray.inference.prediction.video_io import open_frame_stream
from kinoray.loading import open_model
from kinoray.models.base import VideoModel, require_classifier, require_saliency_model
from kinoray.video.files import DecodeError

type PathLike = str | os.PathLike[str]


def load_model(model: PathLike) -> VideoModel:
    """Load a model as a `torch.nn.Module`: on the CPU, in eval mode and in float32.

    It takes uint8 clips (batch, time, height, width, channels), and returns logits (batch, classes) or saliency maps
    (batch, height, width). A two-stream model takes two such tensors, RGB and flow.

    Args:
        model: A model directory, a run directory (which selects its best model) or an MLflow URI.

    Raises:
        UserError: If there is no readable model at that location.
    """
    return open_model(os.fspath(model))


class Predictor:
    """Runs a model in float32 on videos, which are resized and sampled in the same way as its training data.

    A video is the path or URI of a video file, or of a directory of frames. `scores`, `embeddings` and `timeline`
    require a classifier, and `maps` requires a saliency model. All raise `UserError` for the other kind of model, and
    for a video that cannot be read.

    A predictor is thread-safe, and does not change torch's global settings.

    Args:
        model: A model directory, a run directory (which selects its best model) or an MLflow URI.
        device: A torch device, such as "cpu" or "cuda:1". Defaults to the first GPU if there is one.

    Attributes:
        classes: The class names, in the order of the logits. Empty for a saliency model.
    """

    def __init__(self, model: PathLike, device: str | None = None) -> None:
        torch_device = torch.device(device) if device else get_default_device()
        self._model_location = os.fspath(model)
        self._model = load_model(model).optimize_for_inference().to(torch_device)
        self._worker = WorkerContext(torch_device, precision="fp32", loader_threads=1)
        self._lock = threading.Lock()  # embedding hooks and streaming state are attached to the shared model
        self.classes: list[str] = self._model.metadata.classes

    def scores(self, video: PathLike) -> dict[str, float]:
        """Return the probability of each class for `video`, by class name."""
        return self._classify_video(video).get_scores(self.classes)

    def embeddings(self, video: PathLike) -> NDArray[np.float32]:
        """Return the input of the model's last layer for each test clip of `video`, as (clips, features)."""
        return self._classify_video(video).embeddings

    def timeline(self, video: PathLike, window_seconds: float) -> list[TimelineSpan]:
        """Classify consecutive windows of `video`, and merge adjacent ones with the same label.

        Args:
            video: The video.
            window_seconds: The duration of a window. Use the typical duration of the training videos.

        Returns:
            Spans with `start_seconds`, `end_seconds`, `label` and `score`, ordered by start time.
        """
        require(
            MIN_WINDOW_SECONDS <= window_seconds <= MAX_WINDOW_SECONDS,
            f"window_seconds must be between {MIN_WINDOW_SECONDS} and {MAX_WINDOW_SECONDS}, not {window_seconds:g}.",
        )
        model = require_classifier(self._model, self._model_location)
        with (
            self._lock,
            _open_video(video) as input_video,
            open_frame_stream(input_video, model.metadata.frame_config) as frame_stream,
        ):
            windows = predict_windows(model, frame_stream, window_seconds, self._worker)
            return merge_windows(windows, self.classes, multi_label=model.metadata.multi_label)

    def maps(self, video: PathLike, stride: int = 1) -> Iterator[NDArray[np.uint8]]:
        """Yield a saliency map (height, width) for each frame of `video`, computing them lazily.

        The model runs on every `stride`-th frame, and the maps in between are interpolated.
        """
        model = require_saliency_model(self._model, self._model_location)
        require(stride >= 1, f"stride must be at least 1, not {stride}.")
        with (
            _open_video(video) as input_video,
            open_frame_stream(input_video, model.metadata.frame_config) as frame_stream,
        ):
            yield from predict_saliency_maps(model, frame_stream, self._worker, stride)

    def _classify_video(self, video: PathLike) -> Prediction:
        model = require_classifier(self._model, self._model_location)
        with self._lock, _open_video(video) as input_video:
            return classify_video(model, load_test_video(model, os.fspath(video), input_video), self._worker)


@contextmanager
def _open_video(path: PathLike) -> Iterator[InputVideo]:
    """Yield the single video at `path`, and convert a `DecodeError` in the block to a `UserError`."""
    inputs = list_inputs([os.fspath(path)])
    require(
        len(inputs) == 1 and not list_datasets(inputs),
        f"{path} is not a single video. Pass one video file or one directory of frames.",
    )
    try:
        yield inputs[0].get_video()
    except DecodeError as error:
        raise UserError(f"Cannot read {path}: {error}.") from error
