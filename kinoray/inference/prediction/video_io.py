"""Streaming video I/O in constant memory: reading all frames in order, and writing an annotated MP4 copy."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, cast

import av
import cv2
from av.container import OutputContainer
from numpy.typing import NDArray

from kinoray.data.dataset import StoredVideo
from kinoray.inference.prediction.inputs import InputVideo
from kinoray.storage import StoragePath
from kinoray.video.decoder_process import DECODER_TIMEOUT_SECONDS, DecoderProcess
from kinoray.video.frame_config import FrameConfig
from kinoray.video.frames import StreamInfo, stream_frames
from kinoray.video.jpeg import decode_jpeg
from kinoray.video.timestamps import TimedFrame

DEFAULT_FPS = 25  # for image sequences, which have no timestamps
DISPLAY_FRAME_CONFIG = FrameConfig(short_side=720, jpeg_quality=95)  # of annotated copies
TICKS_PER_SECOND = 90_000

_BT601_COLORSPACE = 6  # AVCOL_SPC_SMPTE170M, which is what PyAV converts RGB to

type _StreamItem = StreamInfo | TimedFrame[bytes]


class FrameStream:
    """A single pass over the JPEG frames of a video.

    Each frame has its index in the source, and its time in seconds since the first frame.

    Attributes:
        video_id: The name of the video in error messages.
        info: What the file's header declares. It is corrected once all frames have been read.
        fps: The frame rate.
        fraction_read: The estimated progress through the video, from 0 to 1.
    """

    def __init__(self, video_id: str, items: Iterator[_StreamItem], *, is_resampled: bool) -> None:
        self.video_id = video_id
        self.info = cast(StreamInfo, next(items))
        self.fps = self.info.fps or DEFAULT_FPS
        self.fraction_read = 0.0
        self._items = items
        self._is_resampled = is_resampled

    def __iter__(self) -> Iterator[TimedFrame[bytes]]:
        first_timestamp = None
        for output_index, item in enumerate(self._items):
            if isinstance(item, StreamInfo):
                self.info = item
                continue
            self.fraction_read = item.index / max(item.index + 1, self.info.source_frame_count)
            if item.seconds is None or self._is_resampled:
                seconds = output_index / self.fps
            else:
                if first_timestamp is None:
                    first_timestamp = item.seconds
                seconds = item.seconds - first_timestamp
            yield TimedFrame(item.index, seconds, item.frame)


@contextmanager
def open_frame_stream(video: InputVideo, frame_config: FrameConfig) -> Iterator[FrameStream]:
    """Yield the frames of `video`, decoded in a subprocess according to `frame_config`.

    The frames of a video in a dataset are yielded as they are stored.

    Raises:
        DecodeError: If the video cannot be decoded, on entry or during iteration.
    """
    if isinstance(video, StoredVideo):
        yield FrameStream(video.id, _stream_stored_frames(video), is_resampled=False)
        return
    generate = partial(stream_frames, video, frame_config)
    with DecoderProcess() as decoder, closing(decoder.run(generate, DECODER_TIMEOUT_SECONDS)) as items:
        yield FrameStream(str(video.path), items, is_resampled=bool(frame_config.fps))


def _stream_stored_frames(video: StoredVideo) -> Iterator[_StreamItem]:
    yield StreamInfo(
        size=video.size,
        display_size=video.size,
        fps=video.entry.fps,
        source_frame_count=video.entry.frame_count,
        warning=None,
    )
    for frame_index, jpeg in enumerate(video.iterate_frames()):
        yield TimedFrame(frame_index, None, bytes(jpeg))


class AnnotatedVideoWriter:
    """Provides the frames of a source video, and encodes them after the caller has drawn on them.

    Browsers require H.264 with 4:2:0 chroma subsampling, which needs an even width and height.

    Attributes:
        source_frames: An iterator of (RGB image, time in seconds) over the source video.
    """

    def __init__(self, frame_stream: FrameStream, container: OutputContainer) -> None:
        self.source_frames = _decode_images(frame_stream)
        self._container = container
        self._stream = container.add_stream(
            "libx264", round(frame_stream.fps) or 1, {"preset": "veryfast", "crf": "21"}
        )
        width, height = frame_stream.info.size
        codec_context = self._stream.cctx
        codec_context.time_base = av.AVRational(1, TICKS_PER_SECOND)
        codec_context.colorspace = _BT601_COLORSPACE
        codec_context.width = width + width % 2
        codec_context.height = height + height % 2

    def write_frame(self, image: NDArray, seconds: float) -> None:
        """Encode the RGB `image`, which has the size of the source frames, at the time `seconds`."""
        height, width = image.shape[:2]
        padded_image: Any = cv2.copyMakeBorder(image, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        frame = av.VideoFrame.from_ndarray(padded_image, "rgb24")
        frame.pts = round(seconds * TICKS_PER_SECOND)
        frame.time_base = self._stream.cctx.time_base
        self._container.mux(self._stream.encode(frame))

    def flush(self) -> None:
        """Write the frames that the encoder has buffered. No frame can be written afterwards."""
        self._container.mux(self._stream.encode())


@contextmanager
def open_annotated_video(source_video: InputVideo, path: StoragePath) -> Iterator[AnnotatedVideoWriter]:
    """Yield a writer for a copy of `source_video`. The file appears at `path` when the block succeeds."""
    container_options = {"movflags": "faststart"}  # puts the index first, so that playback can start while loading
    with (
        open_frame_stream(source_video, DISPLAY_FRAME_CONFIG) as frame_stream,
        path.write_atomically() as temporary_path,
        av.open(temporary_path, "w", "mp4", container_options=container_options) as container,
    ):
        writer = AnnotatedVideoWriter(frame_stream, container)
        yield writer
        writer.flush()


def _decode_images(frame_stream: FrameStream) -> Iterator[tuple[NDArray, float]]:
    for timed_frame in frame_stream:
        yield decode_jpeg(timed_frame.frame, video_id=frame_stream.video_id), timed_frame.seconds or 0
