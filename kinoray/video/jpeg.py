"""Decodes stored JPEGs and encodes PNGs.

A JPEG can be decoded at 1/2, 1/4 or 1/8 of its size. That is faster than a full decode and does not alias.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from kinoray.errors import UserError

# OpenCV's "grayscale" reduction flags only set the scale, so they combine with a color flag.
_REDUCTION_FLAGS = {
    1: 0,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
}
_MIN_REDUCED_SIZE_RATIO = 0.875  # a reduced image has at least this fraction of the target size


def get_reduction_factor(size_ratio: float) -> int:
    """Return the largest usable reduction (1, 2, 4 or 8) for an image that is `size_ratio` times the target size."""
    return max(factor for factor in _REDUCTION_FLAGS if factor == 1 or size_ratio / factor >= _MIN_REDUCED_SIZE_RATIO)


def decode_jpeg(
    data: bytes | memoryview, *, video_id: str, reduction_factor: int = 1, is_color: bool = True
) -> NDArray:
    """Decode one stored image.

    Args:
        data: The JPEG.
        video_id: The video to name in the error message.
        reduction_factor: The divisor of the width and height: 1, 2, 4 or 8.
        is_color: Whether to decode to RGB instead of grayscale.

    Returns:
        A uint8 array of shape (height, width, 3) or (height, width).

    Raises:
        UserError: If `data` is not a valid image.
    """
    color_flag = cv2.IMREAD_COLOR_RGB if is_color else cv2.IMREAD_GRAYSCALE
    flags = _REDUCTION_FLAGS[reduction_factor] | color_flag | cv2.IMREAD_IGNORE_ORIENTATION
    image = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if image is None:
        raise UserError(f"A stored image of {video_id} is corrupt. Run `kinoray inspect --verify` on the dataset.")
    return image


def encode_png(image: NDArray) -> bytes:
    """Return the grayscale or BGR `image` encoded as a PNG."""
    _, buffer = cv2.imencode(".png", image)
    return buffer.tobytes()
