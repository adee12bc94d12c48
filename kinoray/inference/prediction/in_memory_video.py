"""Decodes a video in memory to the same images that a dataset would store for it.

The decoder process imports this module to unpickle its frame selector, so it must not import torch.
"""

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from kinoray.data.input_spec import ClassifierInputSpec
from kinoray.data.schema import Stream
from kinoray.video.decoder_process import DECODER_TIMEOUT_SECONDS, DecoderProcess
from kinoray.video.files import VideoSource, list_images
from kinoray.video.flow import compute_flow_images
from kinoray.video.frame_config import EncodedImage, FrameConfig
from kinoray.video.frames import FrameSelector, VideoMetadata, decode_frames
from kinoray.video.image_sequence import read_precomputed_flow

# All callers share one decoder process, which starts on first use: starting it takes longer than decoding a clip.
_decoder_process = DecoderProcess()
_decoder_lock = threading.Lock()


@dataclass(frozen=True)
class InMemoryVideo:
    """A `VideoReader` that holds only the images of one spec's test views, whatever the length of the video.

    Attributes:
        id: The name of the video in error messages.
        size: The width and height of the images.
        lengths: For each stream, the number of frames or flow fields in the whole video.
        images: For each stream, the JPEGs by image index.
        warning: A problem that did not prevent decoding, such as truncation.
    """

    id: str
    size: tuple[int, int]
    lengths: Mapping[Stream, int]
    images: Mapping[Stream, Mapping[int, bytes]]
    warning: str | None = None

    def get_length(self, stream: Stream) -> int:
        """Return the number of frames, or the number of flow fields if `stream` is "flow"."""
        return self.lengths[stream]

    def read_images(self, stream: Stream, indices: Sequence[int]) -> list[bytes]:
        """Return the JPEGs of `stream` at `indices`. Flow field i has its x image at 2i and its y image at 2i + 1."""
        return [self.images[stream][index] for index in indices]


def decode_test_images(
    video_id: str, source: VideoSource, spec: ClassifierInputSpec, frame_config: FrameConfig
) -> InMemoryVideo:
    """Decode the frames that the test views of `spec` read, and compute or load their optical flow.

    Args:
        video_id: The name of the video in error messages.
        source: The video file or image sequence.
        spec: The model's input spec.
        frame_config: How the model's training data was preprocessed.

    Raises:
        DecodeError: If the video cannot be decoded.
    """
    precomputed_field_count = 0
    if "flow" in spec.streams and frame_config.flow == "given" and source.is_image_sequence:
        precomputed_field_count = len(list_images(source.path, "flow_x"))
    select_frames = partial(_get_required_frames, spec, precomputed_field_count)
    frames, metadata = _decode_in_subprocess(source, frame_config, select_frames)
    size = (metadata.width, metadata.height)

    if not precomputed_field_count:
        video = create_in_memory_video(
            video_id, frames, size=size, frame_count=metadata.frame_count, spec=spec, frame_config=frame_config
        )
        return replace(video, warning=metadata.warning)

    field_indices = _get_test_indices(spec, "flow", metadata.frame_count, precomputed_field_count)
    all_flow_images = read_precomputed_flow(source, metadata.width, metadata.height, frame_config)
    flow_images = _index_flow_images(image for image in all_flow_images if image.frame in field_indices)
    return InMemoryVideo(
        id=video_id,
        size=size,
        lengths={"rgb": metadata.frame_count, "flow": precomputed_field_count},
        images={"rgb": frames, "flow": flow_images},
        warning=metadata.warning,
    )


def create_in_memory_video(
    video_id: str,
    frames: Mapping[int, bytes],
    *,
    size: tuple[int, int],
    frame_count: int,
    spec: ClassifierInputSpec,
    frame_config: FrameConfig,
) -> InMemoryVideo:
    """Return a video of `frames`, with the flow fields that the test views of `spec` read, if they read any.

    Args:
        video_id: The name of the video in error messages.
        frames: JPEGs by frame index. Frames that the test views do not need may be absent.
        size: The width and height of the JPEGs.
        frame_count: The number of frames in the whole video.
        spec: The model's input spec.
        frame_config: Gives the flow method and the JPEG quality.
    """
    field_count = _count_computed_fields(frame_count)
    flow_images: list[EncodedImage] = []
    for field_index in _get_test_indices(spec, "flow", frame_count, field_count):
        frame_pair = [frames[index] for index in (field_index, field_index + 1) if index in frames]
        flow_images.extend(compute_flow_images(frame_pair, frame_config, field_index))
    return InMemoryVideo(
        id=video_id,
        size=size,
        lengths={"rgb": frame_count, "flow": field_count},
        images={"rgb": frames, "flow": _index_flow_images(flow_images)},
    )


def _decode_in_subprocess(
    source: VideoSource, frame_config: FrameConfig, select_frames: FrameSelector
) -> tuple[dict[int, bytes], VideoMetadata]:
    """Return the selected JPEGs by frame index, and the video's metadata."""
    generate = partial(decode_frames, source, frame_config, select_frames)
    with _decoder_lock:
        *images, metadata = _decoder_process.run(generate, DECODER_TIMEOUT_SECONDS)
    frames = {image.frame: image.data for image in cast(list[EncodedImage], images)}
    return frames, cast(VideoMetadata, metadata)


def _get_required_frames(spec: ClassifierInputSpec, precomputed_field_count: int, frame_count: int) -> set[int]:
    """Return the frames that the test views read, and the two frames of every flow field that they read."""
    frame_indices = _get_test_indices(spec, "rgb", frame_count, frame_count)
    field_count = precomputed_field_count or _count_computed_fields(frame_count)
    for field_index in _get_test_indices(spec, "flow", frame_count, field_count):
        frame_indices.update(min(index, frame_count - 1) for index in (field_index, field_index + 1))
    return frame_indices


def _get_test_indices(spec: ClassifierInputSpec, stream: Stream, frame_count: int, stream_length: int) -> set[int]:
    if stream not in spec.streams:
        return set()
    return set(spec.get_test_image_indices(stream, frame_count, stream_length).ravel().tolist())


def _count_computed_fields(frame_count: int) -> int:
    """There is a flow field between each two frames. A video of one frame has one field, without motion."""
    return max(1, frame_count - 1)


def _index_flow_images(images: Iterable[EncodedImage]) -> dict[int, bytes]:
    component_offsets = {"flow_x": 0, "flow_y": 1}
    return {2 * image.frame + component_offsets[image.kind]: image.data for image in images}
