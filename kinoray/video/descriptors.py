"""Computes a video's scene descriptor and content fingerprint from grayscale thumbnails of a few of its frames.

Datasets and models store the results, so any change to them requires a new `FINGERPRINT_VERSION`.
"""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

FINGERPRINT_VERSION = 1
FINGERPRINT_BYTES = 64

THUMBNAIL_SIDE = 128  # the short side at which letterbox bars are detected
SAMPLE_COUNT = 32  # evenly spaced frames; `--sampling sparse` stores the same ones for 8 segments

MEDIAN_VIEW, FIRST_VIEW, LAST_VIEW = range(3)  # the rows of a scene descriptor
SCENE_SHAPE = (3, 384)
SCENE_NORM = 400  # the length of a view of unit length after quantization to int8

_SIDE = 32  # of the square images that both descriptors are computed from

_MAX_BAR_LEVEL = 20  # black is 16 in a video that is mistagged as full-range
_MAX_BAR_FRACTION = 0.375  # of the frame, per bar; a portrait video in a 16:9 frame has 0.34

_SCENE_FREQUENCY_COUNT = 8  # per axis
_HARMONIC_WEIGHTS = (0.7, 1, 1)  # for 1, 2 and 3 times the gradient's angle
_CORNER_SHAPE = (6, 10)  # the rows and columns that are ignored in each corner, where logos and clocks are
_MIN_SCENE_NORM = 8  # a view with less texture than this stays shorter than unit length, so it matches less
_TITLE_CARD_SIMILARITY = 0.9

_TEMPORAL_FREQUENCY_COUNT = 6
_SPATIAL_FREQUENCY_COUNT = 16  # per axis
_APPEARANCE_WEIGHT = 0.6  # relative to motion
_BACKGROUND_KNEE = 8  # gray levels; larger contrasts are compressed logarithmically
_MAX_BLANK_STD = 0.25  # gray levels
_MAX_STILL_DEVIATION = 0.5  # gray levels
_STILL_QUANTIZATION_STEP = 0.5

_Images = NDArray[np.float32]


@dataclass(frozen=True)
class VideoDescriptor:
    """The descriptors of one video.

    Attributes:
        scene: One vector each for the temporal median, the first frame and the last frame. The dot product of two
            vectors, divided by `SCENE_NORM` squared, is their similarity, which is at most about 1.
        fingerprint: `FINGERPRINT_BYTES` bytes, of which few bits differ between copies of a video. A blank video's
            fingerprint is all zeros.
    """

    scene: NDArray[np.int8]
    fingerprint: NDArray[np.uint8]


def select_samples(frame_indices: Sequence[int], frame_count: int) -> list[int]:
    """Choose the frames for `compute_descriptor`: the first two, `SAMPLE_COUNT` evenly spaced, and the last two.

    Args:
        frame_indices: The sorted indices of the available frames. The nearest one replaces a missing frame.
        frame_count: The length of the video.

    Returns:
        Positions in `frame_indices`, which may repeat.
    """
    targets = (2 * np.arange(SAMPLE_COUNT) + 1) * frame_count // (2 * SAMPLE_COUNT)
    indices = np.asarray(frame_indices)
    nearest = np.searchsorted((indices[:-1] + indices[1:]) / 2, targets)
    last = len(indices) - 1
    return [0, min(1, last), *nearest.tolist(), max(0, last - 1), last]


def compute_descriptor(thumbnails: Sequence[NDArray[np.uint8]]) -> VideoDescriptor:
    """Return the descriptors of a video, given grayscale `thumbnails` of one size for its `select_samples`."""
    mean_image = np.mean(thumbnails[3:-2:4], axis=0, dtype=np.float32)
    rows = _find_content_rows(mean_image)
    columns = _find_content_rows(mean_image[rows].T)
    squares = _resize_to_squares([thumbnail[rows, columns] for thumbnail in thumbnails])
    samples = squares[2:-2]
    median_image = np.sort(samples, axis=0)[SAMPLE_COUNT // 2]
    first_image = _extrapolate_motion(squares[0], neighbor=squares[1])
    last_image = _extrapolate_motion(squares[-1], neighbor=squares[-2])
    scene = _describe_scene(median_image, first_image, last_image)
    return VideoDescriptor(scene, _compute_fingerprint(samples, median_image))


def _find_content_rows(image: _Images) -> slice:
    """Return the rows of `image` between its letterbox bars, which are black and of equal height."""
    levels = np.sort(image, axis=1)[:, image.shape[1] * 3 // 4]  # the upper quartile ignores a logo in a bar
    tolerance = min(4, 0.05 * levels.max())  # in a dark video, the content is barely brighter than the bars
    is_bar = levels <= np.minimum(levels.min() + tolerance, _MAX_BAR_LEVEL)
    bar_height = int(min(is_bar.argmin(), is_bar[::-1].argmin()))
    if not 0 < bar_height <= _MAX_BAR_FRACTION * len(image) - 1:
        return slice(None)
    return slice(bar_height + 1, -bar_height - 1)  # the next row is partly bar


def _resize_to_squares(images: Sequence[NDArray[np.uint8]]) -> _Images:
    """The result is not rounded, because a dark video has only a few gray levels."""
    row_weights, column_weights = map(_get_resize_matrix, images[0].shape)
    return np.array([row_weights @ image.astype(np.float32) @ column_weights.T for image in images])


def _get_resize_matrix(length: int) -> NDArray[np.float32]:
    """Return the weights that average `length` pixels into `_SIDE` pixels, in proportion to their overlap."""
    edges = np.linspace(0, length, _SIDE + 1, dtype=np.float32)
    coverage = (edges[:, None] - np.arange(length, dtype=np.float32)).clip(0, 1)
    return np.diff(coverage, axis=0) * (_SIDE / length)


def _extrapolate_motion(image: _Images, neighbor: _Images) -> NDArray:
    """Continue the motion from `neighbor` to `image` for half a frame, to the time at which an adjacent clip begins."""
    gain = 40 / (float(image.std()) + 1)  # Farneback's method finds no motion at low contrast
    flow = np.zeros((_SIDE, _SIDE, 2), np.float32)
    cv2.calcOpticalFlowFarneback(
        gain * image, gain * neighbor, flow, 0.5, levels=0, winsize=7, iterations=3, poly_n=5, poly_sigma=1.1, flags=0
    )
    y, x = np.indices((_SIDE, _SIDE), np.float32) + flow.transpose(2, 0, 1)[::-1] / 2
    return cv2.remap(image, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def _describe_scene(median_image: _Images, first_image: _Images, last_image: _Images) -> NDArray[np.int8]:
    median, first, last = (_describe_view(image) for image in (median_image, first_image, last_image))
    views = np.array([median, first, last])
    # A video that starts and ends with one title card would continue every other video that has that card.
    if first @ last > _TITLE_CARD_SIMILARITY * (first @ first) > 2 * (first @ median):
        views[[FIRST_VIEW, LAST_VIEW]] = 0
    return np.rint(views * SCENE_NORM).clip(-127, 127).astype(np.int8)


def _describe_view(image: _Images) -> NDArray:
    """Return the coarse layout of the edge orientations in `image`, as a vector of at most unit length.

    Unlike pixels, orientations tolerate a handheld camera's shifts and a change of exposure.
    """
    log_image = np.log(image + 4)
    gradient: NDArray = np.gradient(log_image, axis=1) + 1j * np.gradient(log_image, axis=0)
    magnitude = np.abs(gradient)
    # Faint and strong edges get equal weights, so that no single object dominates.
    gradient_energy = _average_locally(magnitude**2) + 1e-4
    weights = magnitude / np.sqrt(gradient_energy)
    # Smooth shading, such as vignetting, is similar in unrelated scenes.
    texture_energy = _average_locally(cv2.Laplacian(log_image, -1) ** 2)
    weights *= texture_energy / (texture_energy + gradient_energy)

    direction = gradient / (magnitude + 1e-9)
    harmonics = np.array([weight * direction**order for order, weight in enumerate(_HARMONIC_WEIGHTS, 1)]) * weights
    channels = np.concatenate([harmonics.real, harmonics.imag])
    # Subtracting each row's and column's mean removes edges that cross the frame, such as horizons and banners.
    mask = _get_corner_mask()
    for axis in (-2, -1):
        channels = channels - (channels * mask).sum(axis, keepdims=True) / mask.sum(axis, keepdims=True)
    basis = _get_dct_basis()[1 : _SCENE_FREQUENCY_COUNT + 1]
    vector = (basis @ (channels * mask) @ basis.T).ravel()
    return vector / max(float(np.linalg.norm(vector)), _MIN_SCENE_NORM)


def _average_locally(image: NDArray) -> NDArray:
    return cv2.GaussianBlur(image, (0, 0), 1.5, borderType=cv2.BORDER_REFLECT)


def _compute_fingerprint(images: _Images, median_image: _Images) -> NDArray[np.uint8]:
    """Hash the low frequencies of `images` in space and time, with one random hyperplane per bit.

    Motion has most of the weight, because clips from one fixed camera have the same appearance.
    """
    pixels = images.reshape(SAMPLE_COUNT, -1)
    pixels = pixels - pixels.mean(axis=1, keepdims=True)
    if pixels.std(axis=1).max() < _MAX_BLANK_STD:
        return np.zeros(FINGERPRINT_BYTES, np.uint8)
    mean_pixels = pixels.mean(axis=0)
    # Each image's own gain is removed with the mean, so that a fade or an exposure change is not motion.
    gains = pixels @ mean_pixels / (mean_pixels @ mean_pixels + 1e-6)
    residuals = pixels - np.outer(gains, mean_pixels)

    frequencies = np.arange(1, _TEMPORAL_FREQUENCY_COUNT + 1)
    temporal_basis = _get_dct_basis()[frequencies] * np.sqrt(frequencies, dtype=np.float32)[:, None]
    motion = _compute_unit_spectrum(temporal_basis @ residuals)
    # The median is the background. The mean only matters where that is blank, and would otherwise be noise.
    background = median_image.ravel() - np.median(median_image) + 0.2 * mean_pixels
    background = np.arcsinh(background / _BACKGROUND_KNEE)  # so that no bright object dominates
    appearance = _compute_unit_spectrum(background - background.mean())
    hyperplanes = _get_hyperplanes(len(appearance) + len(motion))
    if np.abs(residuals).max() > _MAX_STILL_DEVIATION:
        return np.packbits(hyperplanes @ np.concatenate([_APPEARANCE_WEIGHT * appearance, motion]) > 0)
    # Appearance alone must tell a still video from other stills of its scene. The parity of a quantized projection
    # is more sensitive than its sign.
    projections = hyperplanes[:, : len(appearance)] @ appearance
    return np.packbits(projections // _STILL_QUANTIZATION_STEP % 2 == 0)


def _compute_unit_spectrum(flat_images: NDArray) -> NDArray:
    """Return the low spatial frequencies of `flat_images` as a unit vector, weighted so that none dominates."""
    basis = _get_dct_basis()[:_SPATIAL_FREQUENCY_COUNT]
    frequencies = np.arange(_SPATIAL_FREQUENCY_COUNT, dtype=np.float32)
    weights = np.sqrt(1 + np.hypot(frequencies[:, None], frequencies))
    vector = (basis @ flat_images.reshape(-1, _SIDE, _SIDE) @ basis.T * weights).ravel()
    return vector / (np.linalg.norm(vector) + 1e-6)


@functools.cache
def _get_dct_basis() -> NDArray:
    """Return the orthonormal DCT matrix, with one frequency per row. `SAMPLE_COUNT` equals `_SIDE`, so both use it."""
    return cv2.dct(np.eye(_SIDE, dtype=np.float32), flags=cv2.DCT_ROWS).T.copy()


@functools.cache
def _get_corner_mask() -> NDArray[np.float32]:
    border_distances = np.minimum(np.arange(_SIDE), np.arange(_SIDE)[::-1])
    is_corner = (border_distances[:, None] < _CORNER_SHAPE[0]) & (border_distances < _CORNER_SHAPE[1])
    return (~is_corner).astype(np.float32)


@functools.cache
def _get_hyperplanes(dimension: int) -> NDArray[np.float32]:
    """Return one row of random signs per bit. A hash draws them, as NumPy's streams may change between releases."""
    random_bytes = hashlib.shake_128(b"kinoray").digest(FINGERPRINT_BYTES * dimension)
    bits = np.unpackbits(np.frombuffer(random_bytes, np.uint8)).reshape(-1, dimension)
    return np.where(bits, np.float32(1), np.float32(-1))
