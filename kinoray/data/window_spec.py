"""The input of a saliency model: a window of frames that ends at the predicted frame, resized without cropping."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import cv2
import numpy as np
from numpy.typing import NDArray

from kinoray.data.dataset import Dataset
from kinoray.data.input_spec import InputShapes, InputSpec
from kinoray.data.schema import Stream
from kinoray.data.transforms import VideoReader
from kinoray.video.frame_config import FlowMethod
from kinoray.video.jpeg import decode_jpeg, get_reduction_factor


@dataclass(frozen=True)
class WindowSpec(InputSpec):
    """A window of `num_frames` consecutive RGB frames of `height` by `width` pixels, as the input "clips"."""

    num_frames: int
    height: int
    width: int

    @property
    def streams(self) -> Sequence[Stream]:  # type: ignore[override]
        return ["rgb"]

    @property
    def window_shape(self) -> tuple[int, int, int, int]:
        """(time, height, width, channels)."""
        return self.num_frames, self.height, self.width, 3

    @property
    def input_shapes(self) -> InputShapes:
        return {"clips": self.window_shape}

    def check_dataset(self, dataset: Dataset, flow_method: FlowMethod = "none") -> None:
        dataset.check_all_frames("every frame")


def get_window_indices(frame_index: int, frame_count: int, window_length: int) -> list[int]:
    """Return the `window_length` frames from which `frame_index` is predicted, with `frame_index` itself last.

    Near the start of the video they are the following frames, in reverse order. If neither side of `frame_index`
    has enough of the video's `frame_count` frames, the longer side is used, and its farthest frame repeats.
    """
    distances = range(window_length - 1, -1, -1)
    following_count = frame_count - 1 - frame_index
    if frame_index >= min(window_length - 1, following_count):
        return [max(0, frame_index - distance) for distance in distances]
    return [min(frame_count - 1, frame_index + distance) for distance in distances]


def iterate_windows[Frame](frames: Iterable[Frame], window_length: int) -> Iterator[list[Frame]]:
    """Yield the window of `window_length` frames for each of `frames`, whose count need not be known in advance."""
    remaining_frames = iter(frames)
    first_frames = list(islice(remaining_frames, 2 * window_length - 1))  # No window looks further ahead.
    for frame_index in range(len(first_frames)):
        yield [first_frames[index] for index in get_window_indices(frame_index, len(first_frames), window_length)]
    window = deque(first_frames, maxlen=window_length)
    del first_frames
    for frame in remaining_frames:
        window.append(frame)
        yield list(window)


def decode_resized(
    jpeg: bytes | memoryview, stored_size: tuple[int, int], size: tuple[int, int], video_id: str
) -> NDArray[np.uint8]:
    """Decode `jpeg`, a frame of `video_id`, and resize it from `stored_size` to `size`. Sizes are (width, height)."""
    reduction = get_reduction_factor(min(stored_size[0] / size[0], stored_size[1] / size[1]))
    image = decode_jpeg(jpeg, video_id=video_id, reduction_factor=reduction)
    return cv2.resize(image, size).astype(np.uint8, copy=False)


def render_window(video: VideoReader, frame_index: int, out: NDArray[np.uint8]) -> None:
    """Write the window for frame `frame_index` of `video` into `out`, of shape (time, height, width, 3)."""
    window_length, height, width, _ = out.shape
    indices = get_window_indices(frame_index, video.get_length("rgb"), window_length)
    for jpeg, frame_out in zip(video.read_images("rgb", indices), out, strict=True):
        frame_out[:] = decode_resized(jpeg, video.size, (width, height), video.id)
