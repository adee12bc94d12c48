"""The input of a segment-based classifier: one clip of RGB frames, RGB differences or stacked flow fields."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import numpy as np

from kinoray.data.dataset import Dataset, get_flow_arguments
from kinoray.data.input_spec import ClassifierInputSpec, InputArrays, InputShapes, TestProtocol, View
from kinoray.data.sampling import (
    SUPPORTED_PROTOCOLS,
    Indices,
    SamplingProtocol,
    sample_test_frames,
    sample_training_frames,
    sample_training_frames_from_stored,
)
from kinoray.data.schema import Stream
from kinoray.data.transforms import (
    VideoReader,
    get_test_crops,
    get_test_short_side,
    render_crops,
    sample_multiscale_crop,
)
from kinoray.video.frame_config import FlowMethod

Modality = Literal["RGB", "Flow", "RGBDiff"]

STEPS_PER_SEGMENT: dict[Modality, int] = {"RGB": 1, "Flow": 5, "RGBDiff": 6}  # consecutive frames or flow fields
CHANNEL_COUNTS: dict[Modality, int] = {"RGB": 3, "Flow": 10, "RGBDiff": 18}
CROP_SCALES = (1, 0.875, 0.75, 0.66)  # Only RGB uses the smallest.


@dataclass(frozen=True)
class ClipSpec(ClassifierInputSpec):
    """A clip of `num_segments` square crops, as the input "clips"."""

    test_options: ClassVar[Collection[str]] = ("sampling", "test_crops", "full_res")

    modality: Modality = "RGB"
    sampling: SamplingProtocol = "sparse"
    num_segments: int = 8
    crop_size: int = 224
    short_side: int = 256  # Test crops are taken as if the frame had been resized to this short side.
    test_crops: int = 1

    @classmethod
    def from_crop_size(cls, crop_size: int, modality: Modality, sampling: SamplingProtocol, num_segments: int) -> Self:
        """Return a spec with the given fields, and the `short_side` that is standard for `crop_size`."""
        return cls(modality, sampling, num_segments, crop_size, get_test_short_side(crop_size))

    @property
    def stream(self) -> Stream:
        """The stored stream that `modality` reads."""
        return "flow" if self.modality == "Flow" else "rgb"

    @property
    def streams(self) -> Sequence[Stream]:  # type: ignore[override]
        return [self.stream]

    @property
    def clip_shape(self) -> tuple[int, int, int, int]:
        """(time, height, width, channels)."""
        return self.num_segments, self.crop_size, self.crop_size, CHANNEL_COUNTS[self.modality]

    @property
    def input_shapes(self) -> InputShapes:
        return {"clips": self.clip_shape}

    def check_dataset(self, dataset: Dataset, flow_method: FlowMethod = "none") -> None:
        manifest = dataset.manifest
        needs_flow = self.stream == "flow"
        matches_stored_sampling = (
            self.modality == "RGB"
            and self.sampling in SUPPORTED_PROTOCOLS[manifest.sampling]
            and self.num_segments == manifest.num_segments
        )
        if not matches_stored_sampling:
            requirement = f"{self.modality} input for {self.sampling} sampling with {self.num_segments} segments"
            flow_arguments = get_flow_arguments(flow_method) if needs_flow else []
            dataset.check_all_frames(requirement, *flow_arguments)
        if needs_flow:
            dataset.check_flow(flow_method)

    def sample_train_view(
        self, video: VideoReader, rng: np.random.Generator, *, flip: bool, has_all_frames: bool = True
    ) -> View:
        length = video.get_length(self.stream)
        if has_all_frames:
            stack_length = STEPS_PER_SEGMENT[self.modality]
            starts = sample_training_frames(self.sampling, length, self.num_segments, rng, stack_length)
        else:
            starts = sample_training_frames_from_stored(self.sampling, length, self.num_segments, rng)
        scales = CROP_SCALES if self.modality == "RGB" else CROP_SCALES[:-1]
        return View(starts, sample_multiscale_crop(*video.size, scales, flip, rng))

    def get_test_starts(self, stream_length: int) -> Indices:
        """Return the first index of each segment, as (clips, segments), for `stream_length` frames or flow fields."""
        return sample_test_frames(self.sampling, stream_length, self.num_segments, STEPS_PER_SEGMENT[self.modality])

    def get_test_views(self, video: VideoReader) -> list[View]:
        boxes = get_test_crops(*video.size, self.crop_size / self.short_side, self.test_crops)
        return [View(starts, box) for starts in self.get_test_starts(video.get_length(self.stream)) for box in boxes]

    def get_test_image_indices(self, stream: Stream, frame_count: int, stream_length: int) -> Indices:
        return self._get_stack_indices(self.get_test_starts(stream_length), stream_length)

    def render_views(self, video: VideoReader, views: Sequence[View], out: InputArrays) -> None:
        starts = np.array([view.frame_indices for view in views])
        indices = self._get_stack_indices(starts, video.get_length(self.stream))
        render_crops(video, self.stream, indices, [view.box for view in views], out["clips"])

    def apply_test_protocol(self, protocol: TestProtocol) -> Self:
        return replace(
            self,
            sampling=protocol.sampling or self.sampling,
            test_crops=protocol.test_crops,
            crop_size=self.short_side if protocol.full_res else self.crop_size,
        )

    def describe_test_protocol(self) -> list[str]:
        return [self.sampling, f"{self.test_crops}-crop"]

    def _get_stack_indices(self, starts: Indices, stream_length: int) -> Indices:
        """Return every frame or flow field that the segments read. Past the end of the video, the last one repeats."""
        return np.minimum(starts[..., None] + np.arange(STEPS_PER_SEGMENT[self.modality]), stream_length - 1)
