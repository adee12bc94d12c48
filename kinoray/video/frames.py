"""Converts a video to JPEG frames. Preprocessing writes them to shards, and prediction keeps them in memory.

The generators here are meant to run in a `DecoderProcess`. They yield None as a heartbeat whenever they make progress
without producing an item, so that the timeout does not expire.
"""

import math
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

import av
import numpy as np
from numpy.typing import NDArray

from kinoray.video.decoder import VideoFileDecoder
from kinoray.video.descriptors import SAMPLE_COUNT, THUMBNAIL_SIDE, VideoDescriptor, compute_descriptor, select_samples
from kinoray.video.files import DecodeError, VideoSource
from kinoray.video.frame_config import EncodedImage, FrameConfig, VideoMetadata
from kinoray.video.frame_encoder import FrameEncoder
from kinoray.video.image_sequence import ImageSequenceDecoder
from kinoray.video.timestamps import FrameObserver, TimedFrame

MAX_FRAME_COUNT = 10_000_000
_SIZE_ESTIMATE_FRAME_COUNT = 6
_MAX_DECODE_ATTEMPTS = 3
_MAX_THUMBNAIL_COUNT = 4 * SAMPLE_COUNT

# Maps a video's frame count to the indices of the frames to keep.
FrameSelector = Callable[[int], Collection[int]]


@dataclass(frozen=True)
class StreamInfo:
    """Describes a video that is being streamed.

    Attributes:
        size: The (width, height) of the JPEGs.
        display_size: The (width, height) at which the source is displayed, before downscaling.
        fps: The output frame rate, or None for an image sequence.
        source_frame_count: The number of frames before resampling.
        warning: A problem that did not prevent decoding, such as truncation.
    """

    size: tuple[int, int]
    display_size: tuple[int, int]
    fps: float | None
    source_frame_count: int
    warning: str | None


class FrameDecoder[Frame](Protocol):
    """Reads the frames of a video file or an image sequence. `Frame` is a handle that `load_frame` accepts.

    Attributes:
        pixel_aspect_ratio: The displayed width of a pixel divided by its height.
        declared_frame_count: The output frame count according to the header, or 0 if it has no duration.
        declared_source_frame_count: The same count before resampling.
        source_frame_count: The number of frames read before resampling. It is final once `iter_frames` has ended.
        warning: A problem found so far that did not prevent decoding.
    """

    pixel_aspect_ratio: float
    declared_frame_count: int
    declared_source_frame_count: int
    source_frame_count: int
    warning: str | None

    @property
    def fps(self) -> float | None:
        """The output frame rate, or None without timestamps."""

    @property
    def source_duration_seconds(self) -> float | None:
        """The duration of the whole source, or None without timestamps."""

    def count_frames(self) -> int:
        """Return the probable output frame count, without decoding."""

    def iter_frames(
        self, required_indices: Collection[int] | None = None, observer: FrameObserver[Frame] | None = None
    ) -> Iterator[TimedFrame[Frame] | None]:
        """Yield output frames and heartbeats, and pass the source frames to `observer`.

        Frames outside `required_indices` may have the wrong pixels.
        """

    def load_frame(self, frame: Frame) -> av.VideoFrame:
        """Return the pixels of a `frame` from `iter_frames`."""


def open_decoder(source: VideoSource, config: FrameConfig) -> FrameDecoder[Any]:
    """Return the decoder for `source` at the frame rate of `config`, or raise `DecodeError`."""
    decoder_class = ImageSequenceDecoder if source.is_image_sequence else VideoFileDecoder
    decoder: FrameDecoder[Any] = decoder_class(source, config)
    _check_frame_count(decoder.declared_frame_count)
    return decoder


def decode_frames(
    source: VideoSource, config: FrameConfig, select_frames: FrameSelector | None = None
) -> Iterator[EncodedImage | VideoMetadata | None]:
    """Decode a video to the JPEGs that a dataset stores.

    Args:
        source: The video.
        config: The size, frame rate and quality of the JPEGs.
        select_frames: Chooses the frames to keep. By default, every frame is kept.

    Yields:
        The kept frames in order and then one `VideoMetadata`, interleaved with heartbeats.

    Raises:
        DecodeError: If the video cannot be decoded or has no frames.
    """
    encoding = yield from _encode_selected_frames(source, config, select_frames, collects_thumbnails=False)
    yield encoding.get_metadata()


def decode_and_describe_frames(
    source: VideoSource, config: FrameConfig, select_frames: FrameSelector | None = None
) -> Iterator[EncodedImage | VideoMetadata | VideoDescriptor | None]:
    """Yield the items of `decode_frames` for the same arguments, and then the video's `VideoDescriptor`.

    The descriptor is computed from the source frames, so it does not depend on `config` or `select_frames`.
    """
    encoding = yield from _encode_selected_frames(source, config, select_frames, collects_thumbnails=True)
    yield encoding.get_metadata()
    assert encoding.thumbnail_collector
    yield compute_descriptor(encoding.thumbnail_collector.get_samples())


def _encode_selected_frames(
    source: VideoSource, config: FrameConfig, select_frames: FrameSelector | None, *, collects_thumbnails: bool
) -> Generator[EncodedImage | None, None, _EncodingPass]:
    """Yield the images and heartbeats of `decode_frames`, and return the pass that produced the images."""
    decoder = open_decoder(source, config)
    if select_frames is None:
        encoding = _EncodingPass(decoder, config, collects_thumbnails=collects_thumbnails)
        yield from encoding.iter_images()
        return encoding

    # The selection depends on the frame count, which only decoding gives for certain. So the images are buffered,
    # and decoded again if the count was wrong.
    expected_count = decoder.count_frames()
    for attempt in range(_MAX_DECODE_ATTEMPTS):
        skip_unselected = attempt == 0
        selected_indices = set(select_frames(max(1, expected_count)))
        encoding = _EncodingPass(
            decoder, config, selected_indices, skip_unselected=skip_unselected, collects_thumbnails=collects_thumbnails
        )
        images = []
        for image in encoding.iter_images():
            if image is not None:
                images.append(image)
            yield None
        may_have_skipped_damage = skip_unselected and decoder.warning is not None
        if encoding.frame_count == expected_count and not may_have_skipped_damage:
            yield from images
            return encoding
        expected_count = encoding.frame_count
    raise DecodeError(f"its frame count changed in each of {_MAX_DECODE_ATTEMPTS} attempts to decode it")


def stream_frames(source: VideoSource, config: FrameConfig) -> Iterator[StreamInfo | TimedFrame[bytes] | None]:
    """Decode `source` to the same JPEGs as `decode_frames` with `config`, with their source indices and timestamps.

    Yields:
        A `StreamInfo` with the declared frame count, every frame, and then a `StreamInfo` with the actual frame
        count, interleaved with heartbeats.
    """
    decoder = open_decoder(source, config)
    encoding = _EncodingPass(decoder, config)
    for timed_frame in encoding.iter_frames():
        if timed_frame is not None and encoding.frame_count == 1:
            yield encoding.get_stream_info(decoder.declared_source_frame_count)
        yield timed_frame
    yield encoding.get_stream_info(decoder.source_frame_count)


def estimate_stored_bytes(
    source: VideoSource, config: FrameConfig, select_frames: FrameSelector | None
) -> Iterator[float]:
    """Yield one estimate of the bytes that `decode_frames` produces for the same arguments.

    The estimate uses the declared frame count and the first frames. This is a generator so that a `DecoderProcess`
    can run it.
    """
    decoder = open_decoder(source, config)
    images = filter(None, _EncodingPass(decoder, config).iter_images())
    image_sizes = [len(image.data) for image in islice(images, _SIZE_ESTIMATE_FRAME_COUNT)]
    frame_count = max(len(image_sizes), decoder.declared_frame_count or decoder.count_frames())
    stored_count = len(select_frames(frame_count)) if select_frames else frame_count
    yield image_sizes[-1] * stored_count


class _ThumbnailCollector[Frame]:
    """A `FrameObserver` that keeps thumbnails of the frames of `decoder` that `select_samples` chooses.

    The spacing follows from the declared frame count. If the video is longer than that, or declares no duration,
    the spacing doubles as often as necessary, so memory is bounded.
    """

    _encoder: FrameEncoder  # created from the first frame

    def __init__(self, decoder: FrameDecoder[Frame]) -> None:
        self._decoder = decoder
        self._declared_frame_count = max(SAMPLE_COUNT, decoder.declared_source_frame_count)
        self._frame_count = 0
        self._sample_stride = 1
        self._thumbnails: dict[int, NDArray[np.uint8]] = {}  # by frame index
        self._last_frames: deque[tuple[int, Frame]] = deque(maxlen=2)  # with their indices

    def is_frame_required(self, index: int, frame_count: int) -> bool:
        return self._is_sampled(index) or index >= frame_count - 2

    def add_frame(self, frame: Frame) -> None:
        if self._is_sampled(self._frame_count):
            self._add_thumbnail(self._frame_count, frame)
        if len(self._thumbnails) > _MAX_THUMBNAIL_COUNT:
            self._sample_stride *= 2
            self._thumbnails = {index: image for index, image in self._thumbnails.items() if self._is_sampled(index)}
        self._last_frames.append((self._frame_count, frame))
        self._frame_count += 1

    def get_samples(self) -> list[NDArray[np.uint8]]:
        """Return the thumbnails that `compute_descriptor` takes."""
        for index, frame in self._last_frames:
            if index not in self._thumbnails:
                self._add_thumbnail(index, frame)
        indices = sorted(self._thumbnails)
        return [self._thumbnails[indices[position]] for position in select_samples(indices, self._frame_count)]

    def _is_sampled(self, index: int) -> bool:
        # Sample k is frame ⌊(k + ½) · declared frame count / SAMPLE_COUNT⌋, as in `select_samples`.
        segment_length = self._declared_frame_count / SAMPLE_COUNT
        sample_index = math.ceil(index / segment_length - 0.5)
        is_segment_center = int((sample_index + 0.5) * segment_length) == index
        return index < 2 or (is_segment_center and sample_index % self._sample_stride == 0)

    def _add_thumbnail(self, index: int, frame: Frame) -> None:
        pixels = self._decoder.load_frame(frame)
        if index == 0:
            config = FrameConfig(short_side=THUMBNAIL_SIDE)
            self._encoder = FrameEncoder(pixels, self._decoder.pixel_aspect_ratio, config)
        self._thumbnails[index] = self._encoder.create_thumbnail(pixels)


class _EncodingPass:
    """One pass over a decoder's frames that encodes `selected_indices`, or all frames if that is None."""

    _encoder: FrameEncoder  # created from the first frame

    def __init__(
        self,
        decoder: FrameDecoder[Any],
        config: FrameConfig,
        selected_indices: set[int] | None = None,
        *,
        skip_unselected: bool = False,
        collects_thumbnails: bool = False,
    ) -> None:
        self.frame_count = 0
        self.thumbnail_collector = _ThumbnailCollector(decoder) if collects_thumbnails else None
        self._decoder = decoder
        self._config = config
        self._selected_indices = selected_indices
        self._required_indices = selected_indices if skip_unselected else None

    def iter_frames(self) -> Iterator[TimedFrame[bytes] | None]:
        decoder = self._decoder
        for timed_frame in decoder.iter_frames(self._required_indices, self.thumbnail_collector):
            if timed_frame is None:
                yield None
                continue
            if self.frame_count == 0:
                first_frame = decoder.load_frame(timed_frame.frame)
                self._encoder = FrameEncoder(first_frame, decoder.pixel_aspect_ratio, self._config)
            is_selected = self._selected_indices is None or self.frame_count in self._selected_indices
            self.frame_count += 1
            _check_frame_count(self.frame_count)
            if is_selected:
                jpeg = self._encoder.encode_frame(decoder.load_frame(timed_frame.frame))
                yield TimedFrame(timed_frame.index, timed_frame.seconds, jpeg)
            else:
                yield None
        if self.frame_count == 0:
            raise DecodeError(decoder.warning or "it has no frames, or none between its start and end times")

    def iter_images(self) -> Iterator[EncodedImage | None]:
        for timed_frame in self.iter_frames():
            if timed_frame is None:
                yield None
            else:
                yield EncodedImage("rgb", self.frame_count - 1, timed_frame.frame)

    def get_metadata(self) -> VideoMetadata:
        return VideoMetadata(
            frame_count=self.frame_count,
            width=self._encoder.width,
            height=self._encoder.height,
            fps=self._decoder.fps,
            warning=self._decoder.warning,
        )

    def get_stream_info(self, source_frame_count: int) -> StreamInfo:
        return StreamInfo(
            size=(self._encoder.width, self._encoder.height),
            display_size=self._encoder.display_size,
            fps=self._decoder.fps,
            source_frame_count=source_frame_count,
            warning=self._decoder.warning,
        )


def _check_frame_count(frame_count: int) -> None:
    if frame_count > MAX_FRAME_COUNT:
        raise DecodeError(f"it exceeds the limit of {MAX_FRAME_COUNT:,} frames")
