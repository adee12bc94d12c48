"""Classifies consecutive windows of a long video, and merges the results into labeled spans."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from kinoray.data.clip_spec import STEPS_PER_SEGMENT, ClipSpec
from kinoray.data.input_spec import ClassifierInputSpec
from kinoray.device import WorkerContext
from kinoray.inference.prediction.classification import (
    Prediction,
    classify_video,
    compute_embeddings,
    record_head_inputs,
)
from kinoray.inference.prediction.in_memory_video import InMemoryVideo, create_in_memory_video
from kinoray.inference.prediction.results import TimelineSpan
from kinoray.inference.prediction.video_io import FrameStream
from kinoray.models.base import Classifier
from kinoray.tasks.classification_metrics import compute_probabilities
from kinoray.video.frame_config import FrameConfig
from kinoray.video.timestamps import TIMESTAMP_TOLERANCE_SECONDS

MULTI_LABEL_THRESHOLD = 0.5


@dataclass(frozen=True)
class WindowPrediction:
    """The prediction for one interval of a video."""

    start_seconds: float
    end_seconds: float
    prediction: Prediction


@dataclass(frozen=True)
class _Window:
    start_seconds: float
    end_seconds: float
    video: InMemoryVideo


def predict_windows(
    model: Classifier, frame_stream: FrameStream, window_seconds: float, worker: WorkerContext
) -> Iterator[WindowPrediction]:
    """Yield the predictions of `model` for consecutive intervals that cover `frame_stream`.

    Each window of `window_seconds` is classified as an independent video. The frames of the last one reach back into
    the previous window, so that they span the full duration. A streaming model instead runs frame by frame.
    """
    if model.supports_streaming:
        yield from _predict_streaming(model, frame_stream, window_seconds, worker)
        return
    for window in _iterate_windows(frame_stream, window_seconds, model.get_input_spec(), model.metadata.frame_config):
        yield WindowPrediction(window.start_seconds, window.end_seconds, classify_video(model, window.video, worker))


def merge_windows(
    windows: Iterable[WindowPrediction], classes: Sequence[str], *, multi_label: bool
) -> list[TimelineSpan]:
    """Merge adjacent `windows` with the same label into spans, ordered by start time.

    A window's label is the most probable of `classes`. With `multi_label`, it has every label whose probability
    exceeds `MULTI_LABEL_THRESHOLD`, so spans may overlap or leave gaps.
    """
    spans: list[TimelineSpan] = []
    open_span_indices: dict[int, int] = {}  # by class index: the index in `spans` of the span that can still grow
    for window in windows:
        probabilities = window.prediction.probabilities
        if multi_label:
            class_indices = np.flatnonzero(probabilities > MULTI_LABEL_THRESHOLD).tolist()
        else:
            class_indices = [int(probabilities.argmax())]

        continued_span_indices = {}
        for class_index in class_indices:
            span_index = open_span_indices.get(class_index)
            if span_index is None:
                span_index = len(spans)
                spans.append(TimelineSpan(window.start_seconds, window.start_seconds, classes[class_index], score=0))
            spans[span_index] = _extend_span(spans[span_index], window, probabilities[class_index])
            continued_span_indices[class_index] = span_index
        open_span_indices = continued_span_indices
    return spans


def _extend_span(span: TimelineSpan, window: WindowPrediction, probability: float) -> TimelineSpan:
    """Extend `span` to the end of `window`, and update its score as a duration-weighted running mean."""
    window_duration = window.end_seconds - window.start_seconds
    span_duration = window.end_seconds - span.start_seconds
    score = span.score + (probability - span.score) * window_duration / span_duration
    return replace(span, end_seconds=window.end_seconds, score=float(score))


def _predict_streaming(
    model: Classifier, frame_stream: FrameStream, window_seconds: float, worker: WorkerContext
) -> Iterator[WindowPrediction]:
    """Step through frames that are as far apart as the segments of a clip of `window_seconds`.

    Each frame runs once. Its prediction is the mean of the logits of the last `num_segments` steps.
    """
    clip_spec = cast(ClipSpec, model.get_input_spec())
    step_spec = replace(clip_spec, sampling="sparse", num_segments=1)
    step_seconds = window_seconds / clip_spec.num_segments
    frames_per_step = STEPS_PER_SEGMENT[clip_spec.modality]
    if clip_spec.stream == "flow":
        frames_per_step += 1  # n flow fields are computed from n + 1 frames

    state = None
    recent_logits: deque[Tensor] = deque(maxlen=clip_spec.num_segments)
    for window in _iterate_windows(frame_stream, step_seconds, step_spec, model.metadata.frame_config, frames_per_step):
        (views,) = step_spec.render_test_views(window.video).values()
        frames = torch.from_numpy(views[0])  # the only time step serves as a batch of one
        with torch.inference_mode(), worker.autocast(), record_head_inputs(model) as head_inputs:
            logits, state = model.step(frames.to(worker.device), state)
        recent_logits.append(logits.cpu())
        mean_logits = torch.cat(list(recent_logits)).mean(0).numpy()
        probabilities = compute_probabilities(mean_logits, model.metadata.multi_label)
        prediction = Prediction(probabilities, compute_embeddings(head_inputs, clip_count=1))
        yield WindowPrediction(window.start_seconds, window.end_seconds, prediction)


def _iterate_windows(
    frame_stream: FrameStream,
    window_seconds: float,
    spec: ClassifierInputSpec,
    frame_config: FrameConfig,
    min_frame_count: int = 1,
) -> Iterator[_Window]:
    """Split `frame_stream` into windows. A window in which no frame starts is merged into the previous one.

    A window's video has the frames of the last `window_seconds`, or the last `min_frame_count` if that is more.
    """
    timestamps: deque[float] = deque()
    jpegs: deque[bytes] = deque()

    def create_window(start_seconds: float, end_seconds: float) -> _Window:
        video = create_in_memory_video(
            frame_stream.video_id,
            dict(enumerate(jpegs)),
            size=frame_stream.info.size,
            frame_count=len(jpegs),
            spec=spec,
            frame_config=frame_config,
        )
        return _Window(round(start_seconds, 6), round(end_seconds, 6), video)

    window_start = 0.0
    timestamp = 0.0
    for timed_frame in frame_stream:
        timestamp = timed_frame.seconds or 0
        frame_window_start = (timestamp + TIMESTAMP_TOLERANCE_SECONDS) // window_seconds * window_seconds
        if frame_window_start > window_start and jpegs:
            yield create_window(window_start, frame_window_start)
            window_start = frame_window_start
        timestamps.append(timestamp)
        jpegs.append(timed_frame.frame)
        earliest_timestamp = timestamp - window_seconds + TIMESTAMP_TOLERANCE_SECONDS
        while len(jpegs) > min_frame_count and timestamps[0] < earliest_timestamp:
            timestamps.popleft()
            jpegs.popleft()
    yield create_window(window_start, max(timestamp, window_start) + 1 / frame_stream.fps)
