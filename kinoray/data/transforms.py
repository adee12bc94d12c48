"""Spatial transforms: choosing crop boxes, and rendering encoded images into cropped, resized uint8 arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import cv2
import numpy as np
from numpy.typing import NDArray

from kinoray.data.sampling import Indices
from kinoray.data.schema import Stream
from kinoray.video.jpeg import decode_jpeg, get_reduction_factor

# The x and y of a crop, in quarters of the margin that it leaves in the frame. Training samples an index into
# `_TRAINING_POSITIONS`, so their order determines the result of a seeded run.
_Position = tuple[int, int]
_CORNERS = ((0, 0), (4, 0), (0, 4), (4, 4))
_CENTER = (2, 2)
_LEFT_AND_RIGHT = ((0, 2), (4, 2))
_BOTTOM = (2, 4)
_TOP = (2, 0)
_QUARTER_POINTS = ((1, 1), (3, 1), (1, 3), (3, 3))
_TRAINING_POSITIONS = (*_CORNERS, _CENTER, *_LEFT_AND_RIGHT, _BOTTOM, _TOP, *_QUARTER_POINTS)


class VideoReader(Protocol):
    """Random access to the encoded images of a video, whether it is in a dataset or decoded into memory."""

    @property
    def id(self) -> str:
        """The name of the video in messages."""

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the frames."""

    def get_length(self, stream: Stream) -> int:
        """Return the number of frames, or the number of flow fields if `stream` is "flow"."""

    def read_images(self, stream: Stream, indices: Sequence[int]) -> Sequence[bytes | memoryview]:
        """Return the encoded images of `stream` at `indices`. Flow field i has its x at 2i and its y at 2i + 1."""


@dataclass(frozen=True)
class CropBox:
    """A region of a frame, in the pixels of the stored frame, and whether to flip it horizontally."""

    left: int
    top: int
    width: int
    height: int
    flip: bool = False


def get_test_short_side(crop_size: int) -> int:
    """Return the short side of the frame that a test crop of `crop_size` is taken from: 256 for 224, as published."""
    return round(crop_size * 256 / 224)


def sample_multiscale_crop(
    frame_width: int, frame_height: int, scales: Sequence[float], flip: bool, rng: np.random.Generator
) -> CropBox:
    """Return a random crop at one of 13 fixed positions, as in Temporal Segment Networks.

    Its width and height are each one of `scales` times the frame's short side, and at most one scale apart.
    If `flip` is true, the crop is flipped with probability 0.5.
    """
    sides = [max(1, int(min(frame_width, frame_height) * scale)) for scale in scales]
    sizes = [(width, height) for i, width in enumerate(sides) for j, height in enumerate(sides) if abs(i - j) <= 1]
    width, height = sizes[rng.integers(len(sizes))]
    position = _TRAINING_POSITIONS[rng.integers(len(_TRAINING_POSITIONS))]
    box = _create_box(frame_width, frame_height, width, height, position)
    return replace(box, flip=flip and rng.random() < 0.5)


def sample_jittered_crop(
    frame_width: int,
    frame_height: int,
    *,
    scale: float,
    jitter: float,
    near_border: bool,
    flip: bool,
    rng: np.random.Generator,
) -> CropBox:
    """Return a crop of random size and position.

    Args:
        frame_width, frame_height: The size of the frame.
        scale: The mean length of each side, as a fraction of the frame's short side.
        jitter: The maximum relative deviation of each side from that mean.
        near_border: Whether to keep the crop within a quarter of its margin from a border, on both axes.
        flip: Whether to flip the crop with probability 0.5.
        rng: The source of randomness.
    """
    frame_size = (frame_width, frame_height)
    size = np.rint(min(frame_size) * scale * rng.uniform(1 - jitter, 1 + jitter, 2)).clip(1, frame_size)
    relative_offsets = rng.uniform(-0.25, 0.25, 2) % 1 if near_border else rng.random(2)
    left, top = np.rint(relative_offsets * (frame_size - size))
    return CropBox(int(left), int(top), int(size[0]), int(size[1]), flip=flip and rng.random() < 0.5)


def get_test_crops(frame_width: int, frame_height: int, scale: float, crop_count: int) -> list[CropBox]:
    """Return `crop_count` square crops whose side is `scale` times the frame's short side.

    `crop_count` is 1 (the center), 3 (along the long side), 5 (corners and center) or 10 (those 5 and their flips).
    """
    side = max(1, round(min(frame_width, frame_height) * scale))
    long_side_ends = _LEFT_AND_RIGHT if frame_width >= frame_height else (_TOP, _BOTTOM)
    outer_positions = {1: (), 3: long_side_ends, 5: _CORNERS, 10: _CORNERS}[crop_count]
    boxes = [_create_box(frame_width, frame_height, side, side, position) for position in (*outer_positions, _CENTER)]
    if crop_count == 10:
        boxes += [replace(box, flip=True) for box in boxes]
    return boxes


def render_crops(
    video: VideoReader, stream: Stream, indices: Indices, boxes: Sequence[CropBox], out: NDArray[np.uint8]
) -> None:
    """Decode, crop, resize and flip images into `out`. An image that several clips read is decoded once.

    Args:
        video: The video to read.
        stream: "rgb" or "flow".
        indices: (clips, time, stack): the frames or flow fields that are stacked along the channel axis.
        boxes: One crop for each clip.
        out: (clips, time, height, width, channels).
    """
    if stream == "flow":  # Each field is two images, x and y.
        indices = np.stack([2 * indices, 2 * indices + 1], axis=-1).reshape(*indices.shape[:2], -1)
    height, width = out.shape[2:4]
    reduction = get_reduction_factor(min(min(box.width / width, box.height / height) for box in boxes))
    unique_indices = list(dict.fromkeys(indices.ravel().tolist()))
    images = {
        index: decode_jpeg(jpeg, video_id=video.id, reduction_factor=reduction, is_color=stream == "rgb")
        for index, jpeg in zip(unique_indices, video.read_images(stream, unique_indices), strict=True)
    }

    for box, clip_indices, clip_out in zip(boxes, indices.tolist(), out, strict=True):
        top = box.top // reduction
        left = box.left // reduction
        region = np.s_[top : top + round(box.height / reduction), left : left + round(box.width / reduction)]
        for stack, step_out in zip(clip_indices, clip_out, strict=True):
            if len(stack) == 1:
                cv2.resize(images[stack[0]][region], (width, height), step_out)
            else:
                cv2.merge([cv2.resize(images[index][region], (width, height)) for index in stack], step_out)
            if box.flip:
                flip_horizontally(step_out, stream)


def flip_horizontally(image: NDArray[np.uint8], stream: Stream) -> None:
    """Flip `image`, of shape (height, width, channels), in place. If `stream` is "flow", also negate its x channels."""
    cv2.flip(image, 1, image)
    if stream == "flow":  # The x and y channels alternate, and x ^ 255 equals 255 − x.
        rows = image.reshape(len(image), -1)
        rows ^= np.tile(np.array([255, 0], np.uint8), rows.shape[1] // 2)


def _create_box(frame_width: int, frame_height: int, width: int, height: int, position: _Position) -> CropBox:
    x_quarters, y_quarters = position
    return CropBox(x_quarters * (frame_width - width) // 4, y_quarters * (frame_height - height) // 4, width, height)
