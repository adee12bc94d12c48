"""The gaze of one frame, stored as two rows of a shard: its fixations and its saliency map."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from kinoray.data.dataset import StoredVideo
from kinoray.data.sampling import Indices
from kinoray.errors import UserError
from kinoray.video.frame_config import EncodedImage
from kinoray.video.jpeg import encode_png

Heatmap = NDArray[np.uint8]  # (height, width)

_COORDINATE_DTYPE = "<i4"


@dataclass(frozen=True)
class Fixations:
    """The fixated pixels of one frame, at the resolution at which they were recorded."""

    size: tuple[int, int]  # width, height
    points: NDArray[np.int32]  # (pixels, 2): x and y, without duplicates

    @classmethod
    def from_mask(cls, mask: NDArray[np.bool_]) -> Self:
        """Return the pixels at which `mask`, of shape (height, width), is true."""
        nonzero = cv2.findNonZero(mask.view(np.uint8))
        points = np.empty((0, 2), np.int32) if nonzero is None else nonzero.reshape(-1, 2).astype(np.int32)
        return cls((mask.shape[1], mask.shape[0]), points)

    def scale_points(self, size: tuple[int, int]) -> NDArray[np.int32]:
        """Return `points` in the coordinates of a frame whose width and height are `size`."""
        return ((self.points + 0.5) * np.divide(size, self.size)).astype(np.int32)


def encode_gaze(frame_index: int, fixations: Fixations, saliency_map: Heatmap | None) -> Iterator[EncodedImage]:
    """Yield the two shard rows of frame `frame_index`. `saliency_map` is None if `fixations` is empty."""
    pairs = np.vstack([fixations.size, fixations.points]).astype(_COORDINATE_DTYPE)
    yield EncodedImage("fixations", frame_index, pairs.tobytes())
    yield EncodedImage("map", frame_index, b"" if saliency_map is None else encode_png(saliency_map))


def read_fixations(video: StoredVideo, frame_index: int) -> Fixations:
    """Return the fixations on frame `frame_index` of `video`."""
    (data,) = video.read_images("gaze", [2 * frame_index])
    pairs = np.frombuffer(data, _COORDINATE_DTYPE).reshape(-1, 2)
    width, height = pairs[0].tolist()
    return Fixations((width, height), pairs[1:])


def read_saliency_map(video: StoredVideo, frame_index: int) -> Heatmap:
    """Return the ground-truth saliency map of frame `frame_index` of `video`. The frame must have fixations."""
    (png,) = video.read_images("gaze", [2 * frame_index + 1])
    saliency_map = cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_GRAYSCALE)
    if saliency_map is None:
        raise UserError(f"A stored saliency map of {video.id} is corrupt. Run `kinoray inspect --verify`.")
    return saliency_map.astype(np.uint8, copy=False)


def get_fixated_frames(video: StoredVideo) -> Indices:
    """Return the sorted indices of the frames of `video` that have fixations."""
    runs = video.entry.fixation_runs or [0, 0]
    return np.concatenate([np.arange(start, stop) for start, stop in zip(runs[::2], runs[1::2], strict=True)])
