"""Computes optical flow from stored frames and encodes it as 8-bit JPEGs.

Flow field i is the motion from frame i to frame i + 1.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import batched, pairwise

import cv2
import numpy as np
from numpy.typing import NDArray

from kinoray.video.frame_config import EncodedImage, FlowMethod, FrameConfig

# Flow is clipped to ±20 pixels at a short side of 256, and proportionally at other sizes, so a stored value keeps its
# meaning when the image is resized.
FLOW_BOUND_PER_SHORT_SIDE = 20 / 256
CPU_PIXELS_PER_BATCH = 2**20
GPU_PIXELS_PER_BATCH = 2**22  # four workers share the memory of one GPU
_DIS_MIN_SIDE = 64  # OpenCV fails on frames smaller than its patches

# Maps grayscale frames (n + 1, height, width) to flow in pixels (n, 2, height, width), with x before y.
FlowEstimator = Callable[[NDArray[np.uint8]], NDArray[np.float32]]


def compute_flow_images(
    jpegs: Iterable[bytes | memoryview], config: FrameConfig, first_frame_index: int = 0
) -> Iterator[EncodedImage]:
    """Compute the flow between consecutive frames.

    Args:
        jpegs: One or more consecutive frames. A single frame produces one field without motion.
        config: Gives the flow method and the JPEG quality.
        first_frame_index: The index of the first of `jpegs` in its video.

    Yields:
        The "flow_x" and "flow_y" images of each field, in order.
    """
    estimate_flow, pixels_per_batch = _get_estimator(config.computed_flow_method)
    frames = (cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_GRAYSCALE) for jpeg in jpegs)
    previous_frame = np.asarray(next(frames))
    frame_index = first_frame_index
    for batch in batched(frames, max(1, pixels_per_batch // previous_frame.size)):
        for field in estimate_flow(np.array([previous_frame, *batch])):
            yield from encode_flow_field(frame_index, quantize_flow(field), config.jpeg_quality)
            frame_index += 1
        previous_frame = np.asarray(batch[-1])
    if frame_index == first_frame_index:
        zero_field = np.zeros((2, *previous_frame.shape), np.float32)
        yield from encode_flow_field(frame_index, quantize_flow(zero_field), config.jpeg_quality)


def encode_flow_field(frame_index: int, planes: Iterable[NDArray], jpeg_quality: int) -> Iterator[EncodedImage]:
    """Yield the quantized x and y `planes` of the field at `frame_index` as JPEGs of `jpeg_quality`."""
    for kind, plane in zip(("flow_x", "flow_y"), planes, strict=True):
        _, buffer = cv2.imencode(".jpg", plane, [cv2.IMWRITE_JPEG_QUALITY, jpeg_quality])
        yield EncodedImage(kind, frame_index, buffer.tobytes())


def quantize_flow(field: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Return `field`, a displacement in pixels, mapped linearly from ± its clipping bound to 0–255."""
    bound = FLOW_BOUND_PER_SHORT_SIDE * min(field.shape[-2:])
    return np.rint(np.clip(field * (127.5 / bound) + 127.5, 0, 255)).astype(np.uint8)


def compute_dis_flow(frames: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Compute flow by dense inverse search (Kroeger et al., 2016), with OpenCV's medium preset.

    Args:
        frames: Grayscale frames of shape (n + 1, height, width).

    Returns:
        Flow in pixels of shape (n, 2, height, width), with x before y.
    """
    height, width = frames.shape[1:]
    padding = ((0, 0), (0, max(0, _DIS_MIN_SIDE - height)), (0, max(0, _DIS_MIN_SIDE - width)))
    padded_frames = np.pad(frames, padding, mode="edge")
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    fields = [
        estimator.calc(first, second, None)  # type: ignore[call-overload]
        for first, second in pairwise(padded_frames)
    ]
    return np.array([cv2.split(field[:height, :width]) for field in fields], np.float32)


def _get_estimator(method: FlowMethod) -> tuple[FlowEstimator, int]:
    """Return the estimator for `method` and the number of pixels to pass to it per call."""
    if method == "dis":
        return compute_dis_flow, CPU_PIXELS_PER_BATCH
    import torch  # takes seconds to import, and DIS does not need it

    from kinoray.video.tvl1 import compute_tvl1_flow

    pixels_per_batch = GPU_PIXELS_PER_BATCH if torch.cuda.is_available() else CPU_PIXELS_PER_BATCH
    return compute_tvl1_flow, pixels_per_batch
