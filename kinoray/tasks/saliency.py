"""Saliency prediction: the task, and the path from frames to maps that `evaluate` and `predict` share."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, chain
from typing import NamedTuple, Protocol

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from kinoray.config.train import SaliencyTrainConfig
from kinoray.data.dataset import Dataset, StoredVideo
from kinoray.data.gaze import get_fixated_frames, read_fixations, read_saliency_map
from kinoray.data.input_spec import InputArrays
from kinoray.data.loader import PIXELS_PER_FORWARD, load_batches
from kinoray.data.sampling import SampleSpec
from kinoray.data.window_spec import WindowSpec, decode_resized, iterate_windows, render_window
from kinoray.device import WorkerContext
from kinoray.errors import require
from kinoray.tasks.base import Task, ValidationResult
from kinoray.tasks.holdout import TrainingVideos
from kinoray.tasks.intervals import compute_mean_interval
from kinoray.tasks.metric_formats import METRICS, SALIENCY_METRICS
from kinoray.tasks.saliency_scoring import FrameScores, SaliencyScorer, StoredGaze, locate_positions, summarize_frames
from kinoray.video.jpeg import encode_png
from kinoray.visualization.overlay import overlay_heatmap

PREVIEW_ROW_COUNT = 6
PREVIEW_PANEL_WIDTH = 320
PREVIEW_CAPTION_HEIGHT = 22

BLUR_SIGMA_PER_WIDTH = 7 / 384

RawMap = NDArray[np.float32]  # the model's output, before `postprocess_map`


class _ValidationFrame(NamedTuple):
    video_position: int  # in `val_indices`
    frame_index: int


@dataclass(frozen=True)
class _FrameResult:
    loss: float
    scores: FrameScores
    preview_row: NDArray[np.uint8] | None


class SaliencyTask(Task):
    """Trains with the KL divergence from the recorded saliency map, on frames that have fixations."""

    name = "saliency"
    output_name = "maps"
    input_spec: WindowSpec

    def __init__(
        self,
        dataset: Dataset,
        input_spec: WindowSpec,
        config: SaliencyTrainConfig,
        training_videos: TrainingVideos | None = None,
    ) -> None:
        super().__init__(dataset, input_spec, config, training_videos)
        fold = config.fold
        check_gaze(dataset, "train", fold)
        self.set_videos(dataset.get_gaze_indices("train", fold), dataset.get_gaze_indices("val", fold), fold)
        self.best_metric = "loss" if config.best_metric == "auto" else config.best_metric
        self._headline_metric = "cc" if config.best_metric == "auto" else config.best_metric
        # All frames with fixations are equally likely to be sampled, as they count equally in the metrics.
        self.sampling_weights = np.array([dataset[index].entry.fixated_frame_count for index in self.train_indices])
        self._flip = config.flip
        self._val_frames = self._select_validation_frames(config.val_clips)

    def load_sample(self, sample: SampleSpec, out: InputArrays) -> NDArray[np.float32]:
        """Write the window of a random fixated frame into `out`, and return that frame's map (height, width)."""
        video = self.dataset[sample.video_index]
        rng = np.random.default_rng(sample.seed)
        frame_index = int(rng.choice(get_fixated_frames(video)))
        target = render_sample(video, frame_index, out["clips"])
        if self._flip and rng.random() < 0.5:
            for image in (*out["clips"], target):
                cv2.flip(image, 1, image)
        return target

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return "loss" for each sample. `outputs` and `targets` are (batch, height, width)."""
        return {"loss": compute_kl_divergence(outputs, targets)}

    def validate(
        self, model: nn.Module, worker: WorkerContext, heartbeat: Callable[[], None]
    ) -> ValidationResult | None:
        """Score up to `val_clips` validation frames, and draw a few of them. Results are ranked by `best_metric`."""
        if not self._val_frames:
            return None
        local_results = self._score_partition(model, worker, heartbeat)
        results = list(chain.from_iterable(worker.all_gather(local_results)))
        holdout = self.val_holdout
        video_positions = np.array([frame.video_position for frame in self._val_frames])
        scores = np.concatenate([result.scores for result in results])
        losses = np.array([result.loss for result in results])
        summary = summarize_frames(scores, video_positions, holdout.group_ids, holdout.is_unshared)
        summary["loss_ci"] = compute_mean_interval(losses, holdout.group_ids[video_positions], METRICS["loss"].bounds)
        summary["headline_metric"] = self._headline_metric
        metrics = {"loss": float(losses.mean())}
        metrics |= {name: summary[name] for name in SALIENCY_METRICS if summary[name] is not None}
        preview = np.vstack([result.preview_row for result in results if result.preview_row is not None])
        return ValidationResult(
            metrics=metrics,
            sort_key=self._get_sort_key(metrics),
            summary=summary,
            preview_png=encode_png(cv2.cvtColor(preview, cv2.COLOR_RGB2BGR)),
        )

    def _get_sort_key(self, metrics: dict[str, float]) -> list[float]:
        if self.best_metric == "loss":
            return [-metrics["loss"]]
        # Most metrics are undefined for constant maps. Such an epoch ranks below all others.
        is_defined = self.best_metric in metrics
        return [float(is_defined), METRICS[self.best_metric].sign * metrics.get(self.best_metric, 0), -metrics["loss"]]

    def _select_validation_frames(self, max_count: int) -> list[_ValidationFrame]:
        """Return up to `max_count` frames, evenly spaced over the fixated frames of all validation videos."""
        fixated_frames = [get_fixated_frames(self.dataset[index]) for index in self.val_indices]
        frame_counts = [len(frames) for frames in fixated_frames]
        positions = _select_evenly_spaced(sum(frame_counts), max_count)
        return [
            _ValidationFrame(video_position, int(fixated_frames[video_position][offset]))
            for video_position, offset in locate_positions(positions, frame_counts)
        ]

    @torch.inference_mode()
    def _score_partition(
        self, model: nn.Module, worker: WorkerContext, heartbeat: Callable[[], None]
    ) -> list[_FrameResult]:
        videos = [self.dataset[index] for index in self.val_indices]
        preview_positions = _select_evenly_spaced(len(self._val_frames), PREVIEW_ROW_COUNT)
        preview_frames = {self._val_frames[position] for position in preview_positions}
        shapes = self.input_spec.input_shapes
        batch_size = max(1, PIXELS_PER_FORWARD[worker.device.type] // math.prod(shapes["clips"][:-1]))
        frame_batches = batched(worker.get_partition(self._val_frames), batch_size)

        def load_frame(frame: _ValidationFrame, out: InputArrays) -> NDArray[np.float32]:
            return render_sample(videos[frame.video_position], frame.frame_index, out["clips"])

        results = []
        for batch in load_batches(frame_batches, load_frame, shapes, worker.device, worker.loader_threads):
            with worker.autocast():
                outputs = model(**batch.inputs).cpu()
            losses = compute_kl_divergence(outputs, torch.from_numpy(np.stack(batch.targets))).tolist()
            for frame, raw_map, loss in zip(batch.items, outputs.numpy(), losses, strict=True):
                video = videos[frame.video_position]
                prediction = postprocess_map(np.nan_to_num(raw_map), read_fixations(video, frame.frame_index).size)
                scores = self._scorer.score_frame(frame.video_position, frame.frame_index, prediction)
                preview_row = None
                if frame in preview_frames:
                    preview_row = _render_preview_row(video, frame.frame_index, prediction)
                results.append(_FrameResult(loss, scores, preview_row))
            heartbeat()
        return results

    @cached_property
    def _scorer(self) -> SaliencyScorer:
        return SaliencyScorer([StoredGaze(self.dataset[index]) for index in self.val_indices])


def render_sample(video: StoredVideo, frame_index: int, out: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Write the window of `frame_index` into `out` (time, height, width, 3), and return its map at that size."""
    render_window(video, frame_index, out)
    _, height, width, _ = out.shape
    saliency_map = read_saliency_map(video, frame_index).astype(np.float32)
    return np.asarray(cv2.resize(saliency_map, (width, height), interpolation=cv2.INTER_AREA), np.float32)


def compute_kl_divergence(predictions: Tensor, targets: Tensor) -> Tensor:
    """Return KL(target || prediction) for each pair of maps (batch, height, width), with both scaled to a sum of 1."""
    predictions = predictions + 1e-12
    predictions = predictions / predictions.sum((1, 2), keepdim=True)
    targets = targets / targets.sum((1, 2), keepdim=True)
    return F.kl_div(predictions.log(), targets, reduction="none").sum((1, 2))


def check_gaze(dataset: Dataset, split: str, fold: int = 1) -> None:
    """Raise `UserError` unless `split` in `fold` of `dataset` has videos with gaze data."""
    require(
        dataset.count_gaze_frames().with_fixations,
        f"{dataset.directory} has no gaze data. Preprocess the videos with a table of eye-tracker fixations, "
        "or with directories of saliency maps.",
    )
    require(
        len(dataset.get_gaze_indices(split, fold)),
        f"{dataset.directory} has no gaze data in the {split} split. `kinoray inspect` shows its splits.",
    )


def _select_evenly_spaced(total: int, max_count: int) -> NDArray[np.int64]:
    """Return up to `max_count` evenly spaced indices below `total`."""
    count = min(total, max_count)
    return ((np.arange(count) + 0.5) * total / max(1, count)).astype(np.int64)


def _render_preview_row(video: StoredVideo, frame_index: int, prediction: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return three captioned RGB panels side by side: the frame, the ground truth and the prediction."""
    width, height = video.size
    panel_height = min(max(1, PREVIEW_PANEL_WIDTH * height // width), 2 * PREVIEW_PANEL_WIDTH)
    window = np.empty((1, panel_height, PREVIEW_PANEL_WIDTH, 3), np.uint8)
    render_window(video, frame_index, window)
    frame = window[0]
    panels = {
        "frame": frame,
        "ground truth": overlay_heatmap(frame, read_saliency_map(video, frame_index)),
        "prediction": overlay_heatmap(frame, prediction),
    }
    for caption, panel in panels.items():
        panel[:PREVIEW_CAPTION_HEIGHT] //= 3  # darkens the background of the caption
        cv2.putText(panel, caption, (6, 16), cv2.FONT_HERSHEY_SIMPLEX, 0.45, (255, 255, 255), 1, cv2.LINE_AA)
    return np.hstack(list(panels.values()))


class WindowPredictor[Frame](Protocol):
    """Runs a saliency model on consecutive windows of one video. It may reuse results between windows."""

    def prepare_frame(self, pixels: Tensor) -> Frame:
        """Convert uint8 `pixels` of shape (height, width, 3) to an element of a window."""

    def predict_window(self, window: list[Frame]) -> Tensor:
        """Return the map, of shape (height, width), for the last frame of `window`."""


def predict_raw_maps[Frame](
    predictor: WindowPredictor[Frame],
    spec: WindowSpec,
    jpegs: Iterable[bytes | memoryview],
    stored_size: tuple[int, int],
    video_id: str,
    worker: WorkerContext,
    stride: int = 1,
) -> Iterator[RawMap]:
    """Yield one raw map for each frame of a video.

    Args:
        predictor: A predictor that has not seen another video.
        spec: The window length and the frame size of the model.
        jpegs: The frames of the video, in order.
        stored_size: The width and height of the JPEG images.
        video_id: The name of the video in error messages.
        worker: The device and the precision.
        stride: The model runs on every `stride`-th frame and on the last one; the other maps are interpolated.
    """

    def prepare_frames() -> Iterator[Frame]:
        for jpeg in jpegs:
            pixels = decode_resized(jpeg, stored_size, (spec.width, spec.height), video_id)
            yield predictor.prepare_frame(torch.from_numpy(pixels).to(worker.device))

    @torch.inference_mode()
    def predict_window(window: list[Frame]) -> RawMap:
        with worker.autocast():
            return predictor.predict_window(window).cpu().numpy()

    def predict_strided_maps() -> Iterator[tuple[int, RawMap]]:
        frame_index = 0
        for frame_index, window in enumerate(iterate_windows(prepare_frames(), spec.num_frames)):
            if frame_index % stride == 0:
                yield frame_index, predict_window(window)
        if frame_index % stride != 0:
            yield frame_index, predict_window(window)

    return interpolate_maps(predict_strided_maps())


def interpolate_maps(indexed_maps: Iterable[tuple[int, RawMap]]) -> Iterator[RawMap]:
    """Yield a map for every frame index up to the last one in `indexed_maps`, interpolating linearly in gaps.

    The indices start at 0 and never decrease. If an index repeats, its first map is used.
    """
    previous_index = -1
    previous_map = None
    for next_index, next_map in indexed_maps:
        if next_index <= previous_index:
            continue
        for frame_index in range(previous_index + 1, next_index + 1):
            if previous_map is None or frame_index == next_index:
                yield next_map
            else:
                previous_weight = np.float32((next_index - frame_index) / (next_index - previous_index))
                yield next_map + (previous_map - next_map) * previous_weight
        previous_index = next_index
        previous_map = next_map


def postprocess_map(raw_map: RawMap, size: tuple[int, int]) -> NDArray[np.uint8]:
    """Blur `raw_map`, resize it to `size` (width, height), and scale it to a maximum of 255."""
    blurred = cv2.GaussianBlur(raw_map, (0, 0), BLUR_SIGMA_PER_WIDTH * raw_map.shape[1])
    resized = cv2.resize(blurred, size, interpolation=cv2.INTER_CUBIC)
    np.maximum(resized, 0, out=resized)
    scale = 255 / max(float(resized.max()), 1e-30)
    return cv2.convertScaleAbs(resized, alpha=scale).astype(np.uint8, copy=False)
