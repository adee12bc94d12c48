"""The two forms of gaze annotation: directories of per-frame images, and an eye tracker's fixations."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from kinoray.data.gaze import Fixations, Heatmap
from kinoray.storage import StoragePath
from kinoray.video.files import DecodeError, get_extension, list_images
from kinoray.video.image_sequence import read_image

DEFAULT_SIGMA_PER_WIDTH = 12.74 / 640  # DHF1K's Gaussian: one degree of visual angle

_LOSSY_EXTENSIONS = ("jpg", "jpeg", "webp")
_MAX_INVALID_FIXATION_FRACTION = 0.5

# A frame's fixations and saliency map. A frame without fixations has no map.
FrameGaze = tuple[Fixations, Heatmap | None]
# Maps a frame's index in the source and its time in seconds (None for an image sequence) to its gaze.
GazeReader = Callable[[int, float | None], FrameGaze]


@dataclass(frozen=True)
class GazeDirectories:
    """One video's gaze as the saliency benchmarks publish it: two directories with one image per frame.

    Attributes:
        map_directory: The saliency maps.
        fixation_directory: The fixation images, if there are any.
        fingerprint: Changes when any of the images does. It is part of cache keys.
    """

    map_directory: StoragePath
    fixation_directory: StoragePath | None
    fingerprint: str

    def list_files(self) -> tuple[list[StoragePath], list[StoragePath]]:
        """Return the paths of the maps and of the fixation images, or raise `DecodeError` if they do not pair up."""
        map_paths = list_images(self.map_directory)
        fixation_paths = list_images(self.fixation_directory) if self.fixation_directory else []
        map_names = [path.name for path in map_paths]
        check_frame_pairing(map_names, "maps", [path.name for path in fixation_paths], "fixation images")
        return map_paths, fixation_paths

    def create_reader(self, display_size: tuple[int, int]) -> GazeReader:
        """Return a function that reads a frame's gaze by index, for a video of `display_size` (width, height)."""
        map_paths, fixation_paths = self.list_files()

        def read_gaze(frame_index: int, seconds: float | None) -> FrameGaze:
            if frame_index >= len(map_paths):  # `check_alignment` reports this once the frame count is known
                return Fixations(display_size, np.empty((0, 2), np.int32)), None
            fixations, saliency_map = read_gaze_images(map_paths[frame_index], fixation_paths[frame_index])
            _check_orientation(display_size, fixations.size)
            return fixations, saliency_map

        return read_gaze

    def check_alignment(
        self, frames: Sequence[str] | int, display_size: tuple[int, int], duration_seconds: float | None
    ) -> str | None:
        """Raise `DecodeError` unless there is one map for each of `frames`, given as file names or as a count.

        The other parameters and the result, a warning, exist for symmetry with `FixationTable.check_alignment`.
        """
        check_frame_pairing(frames, "frames", [path.name for path in list_images(self.map_directory)], "maps")
        return None


@dataclass(frozen=True, eq=False)
class FixationTable:
    """All viewers' fixations on one video.

    Attributes:
        rows: One row per fixation, sorted by start: start and end in seconds, and x and y in displayed pixels.
        sigma: The standard deviation of the saliency maps' Gaussian in pixels, or None for the default.
    """

    rows: NDArray[np.float64]
    sigma: float | None = None

    @property
    def fingerprint(self) -> str:
        """Changes when the fixations or `sigma` do. It is part of cache keys."""
        return f"{hashlib.sha256(self.rows.tobytes()).hexdigest()} {self.sigma}"

    def create_reader(self, display_size: tuple[int, int]) -> GazeReader:
        """Return a function that computes a frame's gaze by time, for a video of `display_size` (width, height)."""
        rows = self.rows[self._get_inside_mask(display_size)]
        start_times, end_times = np.rint(rows[:, :2].T * 1e6)  # in whole microseconds, 0.1 + 0.2 equals 0.3
        points = np.minimum(rows[:, 2:], np.subtract(display_size, 1)).astype(np.int32)
        max_duration = (end_times - start_times).max(initial=0)
        sigma = self.sigma or DEFAULT_SIGMA_PER_WIDTH * display_size[0]

        def read_gaze(frame_index: int, seconds: float | None) -> FrameGaze:
            if seconds is None:
                raise DecodeError("an image sequence has no timestamps to align the fixations with")
            frame_time = round(seconds * 1e6)
            first, stop = np.searchsorted(start_times, [frame_time - max_duration, frame_time], "right")
            active_points = points[first:stop][frame_time < end_times[first:stop]]
            saliency_map = render_saliency_map(active_points, display_size, sigma) if len(active_points) else None
            return Fixations(display_size, np.unique(active_points, axis=0)), saliency_map

        return read_gaze

    def check_alignment(
        self, frames: Sequence[str] | int, display_size: tuple[int, int], duration_seconds: float | None
    ) -> str | None:
        """Check that the fixations lie within a video's `display_size` and `duration_seconds`. `frames` is unused.

        Returns:
            A warning if some do not, otherwise None.

        Raises:
            DecodeError: If most do not.
        """
        width, height = display_size
        duration_seconds = duration_seconds or 0
        is_outside = ~self._get_inside_mask(display_size)
        is_late = self.rows[:, 0] >= duration_seconds
        total = f"{len(self.rows):,} fixations"
        problems = []
        if is_outside.any():
            problems.append(f"{is_outside.sum():,} of {total} lie outside its {width}×{height} pixels")
        if is_late.any():
            problems.append(f"{is_late.sum():,} of {total} start after its {duration_seconds:.1f} seconds")
        message = " and ".join(problems)
        if (is_outside | is_late).mean() > _MAX_INVALID_FIXATION_FRACTION:
            raise DecodeError(f"{message}. Give positions in the video's pixels and times from the video's start")
        return message or None

    def _get_inside_mask(self, size: tuple[int, int]) -> NDArray[np.bool_]:
        positions = self.rows[:, 2:]
        return np.logical_and.reduce((positions >= 0) & (positions <= size), axis=1)


GazeAnnotation = GazeDirectories | FixationTable


def render_saliency_map(points: NDArray[np.int32], size: tuple[int, int], sigma: float) -> Heatmap:
    """Render the sum of one Gaussian per fixation, scaled to a maximum of 255.

    Args:
        points: The fixations' x and y, of shape (n, 2).
        size: The (width, height) of the map.
        sigma: The Gaussians' standard deviation in pixels.
    """

    def compute_gaussians(length: int, centers: NDArray[np.int32]) -> NDArray[np.float32]:
        exponents = -(((np.arange(length) - centers[:, None]) / sigma) ** 2) / 2
        return np.exp(np.maximum(exponents, -30), dtype=np.float32)  # the floor avoids slow subnormal numbers

    width, height = size
    density = compute_gaussians(height, points[:, 1]).T @ compute_gaussians(width, points[:, 0])
    return cv2.convertScaleAbs(density, alpha=255 / float(density.max())).astype(np.uint8, copy=False)


def read_gaze_images(map_path: StoragePath, fixation_path: StoragePath) -> FrameGaze:
    """Return one frame's gaze from `map_path` and `fixation_path`. The map is None if either image is blank."""
    fixations = read_fixation_image(fixation_path)
    if not len(fixations.points):
        return fixations, None
    saliency_map = read_saliency_map(map_path)
    if saliency_map.shape[::-1] != fixations.size:
        raise DecodeError(f"the map {map_path.name} and its fixation image differ in size")
    return fixations, saliency_map if saliency_map.any() else None


def read_fixation_image(path: StoragePath) -> Fixations:
    """Return the fixated pixels in the image at `path`."""
    image = read_image(path, cv2.IMREAD_GRAYSCALE)
    # Lossy compression adds ringing around each fixated pixel.
    threshold = image.max() // 2 if get_extension(path.name) in _LOSSY_EXTENSIONS else 0
    return Fixations.from_mask(image > threshold)


def read_saliency_map(path: StoragePath) -> Heatmap:
    """Return the image at `path` in grayscale."""
    return read_image(path, cv2.IMREAD_GRAYSCALE)


def check_frame_pairing(
    first: Sequence[str] | int, first_noun: str, second: Sequence[str], second_noun: str, allow_any_start: bool = False
) -> None:
    """Check that two sequences of per-frame files have equal lengths and consistent frame numbers.

    The frame numbers must be equal, or differ by a constant offset if both sequences start at 0 or 1.

    Args:
        first: File names, or the frame count of a video file, which accepts any offset.
        first_noun: What the error message calls `first`, in the plural.
        second: File names.
        second_noun: What the error message calls `second`, in the plural.
        allow_any_start: Whether to accept any constant offset.

    Raises:
        DecodeError: If the lengths or frame numbers do not match.
    """
    if isinstance(first, int):
        first_numbers = list(range(first))
        allow_any_start = True
    else:
        first_numbers = [_parse_frame_number(name) for name in first]
    second_numbers = [_parse_frame_number(name) for name in second]
    if len(first_numbers) != len(second_numbers):
        raise DecodeError(f"it has {len(first_numbers):,} {first_noun} and {len(second_numbers):,} {second_noun}")
    if not first_numbers:
        return

    offset = 0
    if allow_any_start or max(first_numbers[0], second_numbers[0]) <= 1:
        offset = second_numbers[0] - first_numbers[0]
    for name, first_number, second_number in zip(second, first_numbers, second_numbers, strict=True):
        if second_number - first_number != offset:
            raise DecodeError(f"its {first_noun} and {second_noun} are numbered differently, starting at {name}")


def _parse_frame_number(name: str) -> int:
    numbers = re.findall(r"\d{1,100}", name)
    return int(numbers[-1]) if numbers else 0


def _check_orientation(video_size: tuple[int, int], map_size: tuple[int, int]) -> None:
    """Raise `DecodeError` if one size is clearly portrait and the other clearly landscape."""
    video_width, video_height = video_size
    map_width, map_height = map_size
    if np.log(video_width / video_height) * np.log(map_width / map_height) < -0.01:
        raise DecodeError(
            f"it is displayed as {video_width}×{video_height} but its maps are {map_width}×{map_height}. "
            "Rotate the maps to match the displayed video"
        )
