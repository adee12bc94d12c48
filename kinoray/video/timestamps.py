"""Selects frames by timestamp: trims them to a time span and resamples them to a frame rate."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Protocol

from kinoray.video.files import TimeSpan

TIMESTAMP_TOLERANCE_SECONDS = 1e-3  # Matroska rounds timestamps to milliseconds


@dataclass(frozen=True)
class TimedFrame[Frame]:
    """A frame and its position in the source video.

    Attributes:
        index: The frame's index in the source, before resampling.
        seconds: The presentation time, or None for an image sequence.
        frame: The frame, in whichever form the producer uses.
    """

    index: int
    seconds: float | None
    frame: Frame


class FrameObserver[Frame](Protocol):
    """Receives every source frame of a time span, including those that resampling then drops."""

    def is_frame_required(self, index: int, frame_count: int) -> bool:
        """Return whether `add_frame` may read the pixels of frame `index` in a span of `frame_count` frames."""

    def add_frame(self, frame: Frame) -> None:
        """Receive the next `frame`."""


def select_frames_by_time[Frame](
    frames: Iterable[tuple[float | None, Frame]],
    *,
    native_fps: float,
    span: TimeSpan,
    target_fps: float | None,
    observer: FrameObserver[Frame] | None = None,
) -> Iterator[TimedFrame[Frame] | None]:
    """Yield the frames within a time span, optionally resampled.

    Args:
        frames: Pairs of presentation time in seconds (None if unknown) and frame, in presentation order.
        native_fps: The source's frame rate, which gives missing timestamps and the duration of the last frame.
        span: The part of the video to keep.
        target_fps: The output frame rate, or None to keep every frame. Each output timestamp takes the frame that
            is displayed at that time, so frames may be dropped or repeated.
        observer: Receives the frames within `span` before they are resampled.

    Yields:
        The selected frames, and None as a heartbeat for each frame that is skipped.
    """
    trimmed = _trim_to_span(_make_timestamps_increasing(frames, native_fps), span, observer)
    if target_fps is None:
        return trimmed
    return _resample_frames(trimmed, native_fps, target_fps)


def _make_timestamps_increasing[Frame](
    frames: Iterable[tuple[float | None, Frame]], fps: float
) -> Iterator[tuple[float, Frame]]:
    """Raw streams have no timestamps, and corrupt files repeat them."""
    previous_seconds = -math.inf
    for seconds, frame in frames:
        if seconds is None or seconds <= previous_seconds:
            seconds = previous_seconds + 1 / fps if math.isfinite(previous_seconds) else 0.0
        previous_seconds = seconds
        yield seconds, frame


def _trim_to_span[Frame](
    frames: Iterable[tuple[float, Frame]], span: TimeSpan, observer: FrameObserver[Frame] | None
) -> Iterator[TimedFrame[Frame] | None]:
    for index, (seconds, frame) in enumerate(frames):
        if seconds >= span.end_seconds - TIMESTAMP_TOLERANCE_SECONDS:
            return
        if span.start_seconds and seconds < span.start_seconds - TIMESTAMP_TOLERANCE_SECONDS:
            yield None
            continue
        if observer:
            observer.add_frame(frame)
        yield TimedFrame(index, seconds, frame)


def _resample_frames[Frame](
    frames: Iterable[TimedFrame[Frame] | None], native_fps: float, target_fps: float
) -> Iterator[TimedFrame[Frame] | None]:
    """Emit a frame once its successor arrives, because only then is its display duration known."""
    displayed: TimedFrame[Frame] | None = None
    first_seconds = 0.0
    seconds = 0.0
    emitted_count = 0

    def count_outputs_before(end_seconds: float) -> int:
        return math.ceil((end_seconds - first_seconds - TIMESTAMP_TOLERANCE_SECONDS) * target_fps)

    for timed_frame in frames:
        if timed_frame is None:
            yield None
            continue
        assert timed_frame.seconds is not None
        seconds = timed_frame.seconds
        if displayed is None:
            first_seconds = seconds
        repeat_count = count_outputs_before(seconds) - emitted_count
        if repeat_count > 0:
            yield from repeat(displayed, repeat_count)
            emitted_count += repeat_count
        else:
            yield None
        displayed = timed_frame

    if displayed is not None:
        total_count = max(1, count_outputs_before(seconds + 1 / native_fps))
        yield from repeat(displayed, total_count - emitted_count)
