"""Decodes video files with PyAV."""

import math
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, cast

import av
from av.container import InputContainer
from av.stream import Disposition

from kinoray.video.files import DecodeError, TimeSpan, VideoSource
from kinoray.video.frame_config import MAX_PIXELS, FrameConfig
from kinoray.video.frame_encoder import check_frame_size
from kinoray.video.timestamps import FrameObserver, TimedFrame, select_frames_by_time

MAX_DURATION_HOURS = 48
# Downscaling by this factor does the work of the deblocking filter, which non-reference frames then skip.
SKIP_DEBLOCKING_MIN_DOWNSCALE = 2.5

_DEFAULT_FPS = 25
_SEEK_MARGIN_SECONDS = 2  # the B-frames displayed just before a keyframe cannot be decoded from it
_REORDER_MARGIN_SECONDS = 5  # packets are in decoding order, so a span's last packets may follow later ones
_TRIMMED_MARGIN_SECONDS = 2  # a file that was trimmed to a span is less than this much longer than the span

_REJECTED_FORMATS = {
    *("concat", "dash", "hls", "imf", "sdp", "vobsub"),  # refer to other files or URLs
    "image2",  # still images, like the "*_pipe" formats
    *("tty", "bin", "adf", "idf", "xbin"),  # render any text file as a video
}
_CONTAINER_OPTIONS = {
    "format_whitelist": ",".join(
        name for name in av.formats_available if name not in _REJECTED_FORMATS and not name.endswith("_pipe")
    ),
    "protocol_whitelist": "none",  # FFmpeg receives an open file, so it never needs to open anything
    "max_pixels": str(MAX_PIXELS),
}
_INEXACT_SEEK_FLAGS = av.format.Flags.ts_discont.value | av.format.Flags.no_timestamps.value

# Pairs of a timestamp, in units of the stream's time base, and a frame.
type _DecodedFrames = Iterator[tuple[int | None, av.VideoFrame]]


class VideoFileDecoder:
    """The `FrameDecoder` for a video file. Every method reopens the file and reads it from the start.

    Args:
        source: The file and the time span to decode.
        config: Gives the output frame rate and the size that the frames will be downscaled to.

    Raises:
        DecodeError: If the file is not a video, or exceeds the limits on frame size or duration.
    """

    def __init__(self, source: VideoSource, config: FrameConfig) -> None:
        self._path = source.path
        self._target_fps = config.fps
        with self._open_stream() as (container, stream):
            check_frame_size(stream.cctx.width, stream.cctx.height)
            source_short_side = min(stream.cctx.width, stream.cctx.height)
            self._skips_deblocking = source_short_side >= SKIP_DEBLOCKING_MIN_DOWNSCALE * config.short_side
            self._uses_dts = container.format.name == "avi"  # AVI stores decoding times, not presentation times
            self._native_fps = _get_native_fps(container, stream)
            self._declared_seconds = _get_declared_seconds(container, stream)
            self.pixel_aspect_ratio = float(stream.sample_aspect_ratio or 1)

        self._span = _resolve_span(source.span, self._declared_seconds)
        span_seconds = max(0, min(self._declared_seconds, self._span.end_seconds) - self._span.start_seconds)
        if span_seconds > MAX_DURATION_HOURS * 3600:
            raise DecodeError(
                f"its duration of {span_seconds / 3600:,.0f} hours exceeds the limit of {MAX_DURATION_HOURS} hours"
            )

        self.fps = config.fps or self._native_fps
        self.declared_frame_count = round(span_seconds * self.fps)
        self.declared_source_frame_count = round(span_seconds * self._native_fps)
        self.source_frame_count = 0
        self.warning: str | None = None

        # `count_frames` fills these if each packet is known to be exactly one frame.
        self._packet_timestamps: list[int] = []
        self._span_timestamps: list[int | None] = []  # after trimming
        self._output_timestamps: list[int | None] = []  # after trimming and resampling

    @property
    def source_duration_seconds(self) -> float:
        """The declared duration, or the duration of the decoded frames if that is longer."""
        return max(self._declared_seconds, self.source_frame_count / self._native_fps)

    def count_frames(self) -> int:
        """Return the output frame count, from packets alone. Unlike the header, that is nearly always correct."""
        with self._open_stream() as (container, stream):
            packets = self._read_packets(container, stream, self._span.end_seconds + _REORDER_MARGIN_SECONDS)
            timestamps = [packet.dts if self._uses_dts else packet.pts for packet in packets if not packet.is_discard]
            if None not in timestamps:
                cast(list[int], timestamps).sort()
            timed_packets = [(_convert_to_seconds(timestamp, stream), timestamp) for timestamp in timestamps]
            is_mov_or_matroska = container.format.name.startswith(("mov", "matroska"))
            has_one_frame_per_packet = is_mov_or_matroska and stream.cctx.name in ("h264", "hevc")
        output_timestamps = [timed.frame for timed in self._select_frames(timed_packets) if timed]
        has_unique_timestamps = len(set(timestamps) - {None}) == len(timestamps)
        if has_one_frame_per_packet and has_unique_timestamps:
            self._packet_timestamps = cast(list[int], timestamps)
            trimmed = select_frames_by_time(
                timed_packets, native_fps=self._native_fps, span=self._span, target_fps=None
            )
            self._span_timestamps = [timed.frame for timed in trimmed if timed]
            self._output_timestamps = output_timestamps
        return len(output_timestamps)

    def iter_frames(
        self, required_indices: Collection[int] | None = None, observer: FrameObserver[av.VideoFrame] | None = None
    ) -> Iterator[TimedFrame[av.VideoFrame] | None]:
        """Yield the output frames, and None as a heartbeat for each source frame that is dropped.

        Args:
            required_indices: The output frames whose pixels the caller reads, or None for all. After
                `count_frames`, any other non-reference frame may be skipped and replaced by the preceding frame.
            observer: Receives the source frames of the span. Those that it requires are never skipped.
        """
        skippable_timestamps = []
        if required_indices is not None:
            required = {pts for index, pts in enumerate(self._output_timestamps) if index in required_indices}
            if observer:
                required |= {
                    pts
                    for index, pts in enumerate(self._span_timestamps)
                    if observer.is_frame_required(index, len(self._span_timestamps))
                }
            skippable_timestamps = [pts for pts in self._packet_timestamps if pts not in required]
        return self._select_frames(self._decode_stream(skippable_timestamps), observer)

    def load_frame(self, frame: av.VideoFrame) -> av.VideoFrame:
        """Return `frame`, which `iter_frames` has already decoded."""
        return frame

    def _select_frames[Frame](
        self, frames: Iterable[tuple[float | None, Frame]], observer: FrameObserver[Frame] | None = None
    ) -> Iterator[TimedFrame[Frame] | None]:
        return select_frames_by_time(
            frames, native_fps=self._native_fps, span=self._span, target_fps=self._target_fps, observer=observer
        )

    def _decode_stream(self, skippable_timestamps: list[int]) -> Iterator[tuple[float | None, av.VideoFrame]]:
        with self._open_stream() as (container, stream):
            self.source_frame_count = 0
            frames = self._decode_packets(container, stream, set(skippable_timestamps))
            for timestamp, frame in _fill_skipped_frames(frames, skippable_timestamps):
                self.source_frame_count += 1
                yield _convert_to_seconds(timestamp, stream), frame

    def _decode_packets(
        self, container: InputContainer, stream: av.VideoStream, skippable_timestamps: set[int]
    ) -> _DecodedFrames:
        codec_options: dict[str, Any] = {"max_pixels": str(MAX_PIXELS)}
        if self._skips_deblocking:
            codec_options["skip_loop_filter"] = "noref"
        stream.cctx.options = codec_options
        stream.cctx.thread_count = 1  # every core already runs a decoder

        pending_dts: deque[int | None] = deque()  # of the frames in the decoder's reorder buffer
        for packet in chain(self._read_packets(container, stream), [None]):  # None flushes the decoder
            if skippable_timestamps:
                is_skippable = packet and packet.pts in skippable_timestamps
                stream.cctx.skip_frame = "NONREF" if is_skippable else "DEFAULT"
            try:
                frames = stream.decode(packet)
            except av.InvalidDataError, av.ArgumentError, av.PermissionError:  # some codecs return -1, or EPERM
                frames = []
                self.warning = self.warning or "damaged: some frames could not be decoded"
            if packet:
                pending_dts.append(packet.dts)
                while len(pending_dts) > len(frames) + stream.cctx.reorder_depth:  # some packets produced no frame
                    pending_dts.popleft()
            for frame in frames:
                dts = pending_dts.popleft() if pending_dts else None
                yield (dts if self._uses_dts else frame.pts), frame

    def _read_packets(
        self, container: InputContainer, stream: av.VideoStream, end_seconds: float = math.inf
    ) -> Iterator[av.Packet]:
        """Yield the stream's packets from the keyframe before the span, and set `warning` for a truncated file."""
        seek_seconds = self._span.start_seconds - _SEEK_MARGIN_SECONDS
        if seek_seconds > 0 and not container.format.flags & _INEXACT_SEEK_FLAGS:
            offset = (stream.start_time or 0) + int(seek_seconds / float(stream.time_base))
            container.seek(offset, stream=stream)

        read_seconds = 0.0
        try:
            for packet in container.demux():
                # Without a stream duration, the declared duration is the container's and covers every stream.
                if packet.pts is not None and (packet.stream is stream or not stream.duration):
                    packet_end_seconds = (packet.pts + (packet.duration or 0)) * float(packet.time_base)
                    read_seconds = max(read_seconds, packet_end_seconds)
                if packet.stream is stream and packet.size:
                    if (_convert_to_seconds(packet.pts, stream) or 0) > end_seconds:
                        return
                    yield packet
        except av.FFmpegError:
            self.warning = "truncated: the rest of the file cannot be read"

        tolerance_seconds = max(0.02 * self._declared_seconds, 3 / self._native_fps)
        if read_seconds and read_seconds < self._declared_seconds - tolerance_seconds:
            self.warning = f"truncated: it ends after {read_seconds:.1f} of {self._declared_seconds:.1f} seconds"

    @contextmanager
    def _open_stream(self) -> Iterator[tuple[InputContainer, av.VideoStream]]:
        with self._path.open_stream() as file:
            if not file.read(1):
                raise DecodeError("the file is empty")
            file.seek(0)
            try:
                container = av.open(file, "r", options=_CONTAINER_OPTIONS, buffer_size=2**20)
            except av.FFmpegError as error:
                raise DecodeError("it is not a video file, or is too damaged to open") from error
            with container:
                stream = cast(av.VideoStream | None, container.streams.best("video"))
                if stream is None or stream.disposition & Disposition.attached_pic:
                    if container.streams.audio:
                        raise DecodeError("it has no video stream, only audio")
                    raise DecodeError("it has no video stream")
                if stream.cctx is None:
                    raise DecodeError("FFmpeg has no decoder for its codec")
                yield container, stream


def _fill_skipped_frames(frames: _DecodedFrames, skippable_timestamps: list[int]) -> _DecodedFrames:
    """Repeat the preceding frame for each frame that the decoder skipped, so that frame indices stay correct.

    Nothing is inserted after an interlaced frame, because its two fields may be two packets.
    """
    pending_timestamps = deque(skippable_timestamps)
    placeholder = None
    for timestamp, frame in frames:
        while pending_timestamps and timestamp is not None and pending_timestamps[0] <= timestamp:
            skipped_timestamp = pending_timestamps.popleft()
            if skipped_timestamp < timestamp and placeholder:
                yield skipped_timestamp, placeholder
        yield timestamp, frame
        placeholder = None if frame.interlaced_frame else frame
    if placeholder:
        for skipped_timestamp in pending_timestamps:
            yield skipped_timestamp, placeholder


def _resolve_span(span: TimeSpan | None, declared_seconds: float) -> TimeSpan:
    if span is None:
        return TimeSpan()
    is_trimmed = declared_seconds < span.end_seconds - span.start_seconds + _TRIMMED_MARGIN_SECONDS
    return TimeSpan() if span.ignore_if_trimmed and is_trimmed else span


def _convert_to_seconds(timestamp: int | None, stream: av.VideoStream) -> float | None:
    if timestamp is None:
        return None
    return (timestamp - (stream.start_time or 0)) * float(stream.time_base)


def _get_native_fps(container: InputContainer, stream: av.VideoStream) -> float:
    is_raw_stream = container.format.flags & av.format.Flags.no_timestamps.value
    if stream.average_rate and not is_raw_stream:  # FFmpeg reports an average rate of 25 for every raw stream
        return float(stream.average_rate)
    return float(stream.guessed_rate or _DEFAULT_FPS)


def _get_declared_seconds(container: InputContainer, stream: av.VideoStream) -> float:
    """Return the duration in the file's header, or 0 if there is none."""
    if container.format.name == "avi":  # FFmpeg scales an AVI's duration down to the size of a truncated file
        return stream.frames * float(stream.time_base)
    if stream.duration:
        return stream.duration * float(stream.time_base)
    return (container.duration or 0) / av.time_base
