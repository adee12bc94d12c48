"""The input of a two-stream network: a sequence of chunks, each one RGB frame and the ten flow fields around it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray

from kinoray.data.dataset import Dataset, get_flow_arguments
from kinoray.data.input_spec import ClassifierInputSpec, InputArrays, InputShapes, TestProtocol, View
from kinoray.data.sampling import Indices, align_strided_clips, sample_segments, sample_strided, sample_training_frames
from kinoray.data.schema import Stream
from kinoray.data.transforms import CropBox, VideoReader, render_crops, sample_jittered_crop
from kinoray.video.frame_config import FlowMethod

FLOW_FIELDS_PER_CHUNK = 10  # from t − 5 to t + 4, for the chunk centered on frame t
CHANNEL_COUNTS = {"rgb": 3, "flow": 2 * FLOW_FIELDS_PER_CHUNK}
MAX_ASPECT_RATIO = 4  # At test time, a more elongated frame is compressed to this ratio.


@dataclass(frozen=True)
class ChunkSpec(ClassifierInputSpec):
    """One input per stream, named "rgb" or "flow": square crops in training, and whole frames at test time."""

    test_options: ClassVar[Collection[str]] = ("test_clips", "test_flips")

    streams: Sequence[Stream] = ("rgb", "flow")
    num_chunks: int = 5
    sampling: Literal["strided", "sparse"] = "strided"
    strides: Sequence[int] = (5, 15)  # The minimum and maximum in training. Testing uses the maximum.
    crop_size: int = 224
    short_side: int = 256  # of the whole frames at test time
    crop_jitter: float = 0.25
    near_border: bool = True
    training_chunks: int = 5  # A single stream may train on fewer chunks than `num_chunks`.
    test_clips: int = 1
    test_flips: bool = True

    @property
    def input_shapes(self) -> InputShapes:
        return self._get_shapes(self.training_chunks, self.crop_size, self.crop_size)

    def get_test_shapes(self, video: VideoReader) -> InputShapes:
        return self._get_shapes(self.num_chunks, *self._get_whole_frame_shape(video))

    def check_dataset(self, dataset: Dataset, flow_method: FlowMethod = "none") -> None:
        if "flow" in self.streams:
            dataset.check_all_frames("every frame", *get_flow_arguments(flow_method))
            dataset.check_flow(flow_method)
        else:
            dataset.check_all_frames("every frame")

    def sample_train_view(
        self, video: VideoReader, rng: np.random.Generator, *, flip: bool, has_all_frames: bool = True
    ) -> View:
        valid_centers = _get_valid_centers(video.get_length("rgb"))
        if self.sampling == "sparse":
            offsets = sample_training_frames("sparse", len(valid_centers), self.training_chunks, rng)
        else:
            min_stride, max_stride = self.strides
            stride = int(rng.integers(min_stride, max_stride + 1))
            (offsets,) = sample_strided(rng.random(1), len(valid_centers), self.training_chunks, stride)
        box = sample_jittered_crop(
            *video.size,
            scale=self.crop_size / self.short_side,
            jitter=self.crop_jitter,
            near_border=self.near_border,
            flip=flip,
            rng=rng,
        )
        return View(valid_centers.start + offsets, box)

    def get_test_centers(self, frame_count: int) -> Indices:
        """Return the center frame of each test chunk, as (clips, chunks), for a video of `frame_count` frames.

        A single clip is centered in the video, and several are spaced evenly over it.
        """
        valid_centers = _get_valid_centers(frame_count)
        phases = (np.arange(self.test_clips) + 0.5) / self.test_clips
        if self.sampling == "sparse":
            return valid_centers.start + sample_segments(phases[:, None], len(valid_centers), self.num_chunks)
        _, max_stride = self.strides
        clips = sample_strided(phases, len(valid_centers), self.num_chunks, max_stride)
        return valid_centers.start + align_strided_clips(clips, max_stride)

    def get_test_views(self, video: VideoReader) -> list[View]:
        """Return one whole-frame view for each test clip. The model adds the flipped views of `test_flips`."""
        box = CropBox(0, 0, *video.size)
        return [View(centers, box) for centers in self.get_test_centers(video.get_length("rgb"))]

    def get_test_image_indices(self, stream: Stream, frame_count: int, stream_length: int) -> Indices:
        return _get_stack_indices(stream, self.get_test_centers(frame_count), stream_length)

    def render_views(self, video: VideoReader, views: Sequence[View], out: InputArrays) -> None:
        for stream in self.streams:
            for view, view_out in zip(views, out[stream], strict=True):
                _render_view(video, stream, view, view_out)

    def render_whole_frames(self, video: VideoReader, stream: Stream, centers: Indices) -> NDArray[np.uint8]:
        """Return the uncropped chunks of `stream` at the frames `centers`, as (centers, height, width, channels)."""
        out = np.empty((len(centers), *self._get_whole_frame_shape(video), CHANNEL_COUNTS[stream]), np.uint8)
        _render_view(video, stream, View(centers, CropBox(0, 0, *video.size)), out)
        return out

    def apply_test_protocol(self, protocol: TestProtocol) -> Self:
        return replace(self, test_clips=protocol.test_clips, test_flips=self.test_flips or protocol.test_flips)

    def describe_test_protocol(self) -> list[str]:
        words = [f"{self.test_clips}-clip"]
        if self.test_flips:
            words.append("flips")
        return words

    def _get_shapes(self, chunk_count: int, height: int, width: int) -> InputShapes:
        return {stream: (chunk_count, height, width, CHANNEL_COUNTS[stream]) for stream in self.streams}

    def _get_whole_frame_shape(self, video: VideoReader) -> tuple[int, int]:
        """Return the height and width that the frames of `video` are resized to at test time."""
        width, height = (round(self.short_side * min(side / min(video.size), MAX_ASPECT_RATIO)) for side in video.size)
        return height, width


def _get_valid_centers(frame_count: int) -> range:
    """Return the frames that have a complete stack of flow fields around them, or else the middle of the video."""
    margin = min(FLOW_FIELDS_PER_CHUNK // 2, (frame_count - 1) // 2)
    return range(margin, frame_count - margin)


def _get_stack_indices(stream: Stream, centers: Indices, stream_length: int) -> Indices:
    """Return the frames or flow fields that each chunk reads. Past either end of the video, the nearest repeats."""
    offsets = np.arange(FLOW_FIELDS_PER_CHUNK) - FLOW_FIELDS_PER_CHUNK // 2 if stream == "flow" else np.arange(1)
    return np.clip(centers[..., None] + offsets, 0, stream_length - 1)


def _render_view(video: VideoReader, stream: Stream, view: View, out: NDArray[np.uint8]) -> None:
    indices = _get_stack_indices(stream, view.frame_indices, video.get_length(stream))
    render_crops(video, stream, indices[None], [view.box], out[None])
