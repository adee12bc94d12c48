"""Reads a directory with one image per frame as a video."""

from collections.abc import Collection, Iterator

import av
import cv2
import numpy as np
from numpy.typing import NDArray

from kinoray.storage import StoragePath
from kinoray.video.files import DecodeError, VideoSource, list_images
from kinoray.video.flow import encode_flow_field
from kinoray.video.frame_config import EncodedImage, FrameConfig
from kinoray.video.frame_encoder import check_frame_size
from kinoray.video.timestamps import FrameObserver, TimedFrame


class ImageSequenceDecoder:
    """The `FrameDecoder` for a directory of images, which have no timestamps.

    Args:
        source: The directory.
        config: Only checked for a frame rate, which cannot be applied and produces a warning.

    Raises:
        DecodeError: If `source` has a time span.
    """

    def __init__(self, source: VideoSource, config: FrameConfig) -> None:
        if source.span:
            raise DecodeError("an image sequence has no timestamps, so it cannot have a start or end time")
        self._image_paths = list_images(source.path)
        self.pixel_aspect_ratio = 1.0
        self.fps = None
        self.source_duration_seconds = None
        self.declared_frame_count = len(self._image_paths)
        self.declared_source_frame_count = len(self._image_paths)
        self.source_frame_count = len(self._image_paths)
        self.warning = "an image sequence has no timestamps, so --fps was not applied" if config.fps else None

    def count_frames(self) -> int:
        """Return the number of images."""
        return len(self._image_paths)

    def iter_frames(
        self, required_indices: Collection[int] | None = None, observer: FrameObserver[StoragePath] | None = None
    ) -> Iterator[TimedFrame[StoragePath]]:
        """Yield the path of every image, and pass it to `observer`.

        Only `load_frame` reads a file, so `required_indices` is not needed.
        """
        for index, path in enumerate(self._image_paths):
            if observer:
                observer.add_frame(path)
            yield TimedFrame(index, None, path)

    def load_frame(self, frame: StoragePath) -> av.VideoFrame:
        """Return the decoded image at the path `frame`."""
        return av.VideoFrame.from_ndarray(read_image(frame, cv2.IMREAD_COLOR_RGB), "rgb24")


def read_image(path: StoragePath, flags: int) -> NDArray[np.uint8]:
    """Return the image at `path`, decoded with the `cv2.IMREAD_*` `flags`.

    Raises:
        DecodeError: If the file is not an image, or exceeds the size limits.
    """
    data = np.frombuffer(path.read_bytes(), np.uint8)
    image = cv2.imdecode(data, flags) if data.size else None
    if image is None:
        raise DecodeError(f"{path.name} is not a readable image")
    check_frame_size(image.shape[1], image.shape[0])
    return image.astype(np.uint8, copy=False)


def read_precomputed_flow(source: VideoSource, width: int, height: int, config: FrameConfig) -> Iterator[EncodedImage]:
    """Yield the flow images in the directory of `source`, resized to `width` × `height` and encoded per `config`.

    Raises:
        DecodeError: If there are no flow images, or the numbers of x and y images differ.
    """
    x_paths = list_images(source.path, "flow_x") if source.is_image_sequence else []
    y_paths = list_images(source.path, "flow_y") if source.is_image_sequence else []
    if not x_paths or len(x_paths) != len(y_paths):
        raise DecodeError(f"it has {len(x_paths)} flow_x and {len(y_paths)} flow_y images")
    for frame_index, paths in enumerate(zip(x_paths, y_paths, strict=True)):
        planes = [read_image(path, cv2.IMREAD_GRAYSCALE) for path in paths]
        resized_planes = [cv2.resize(plane, (width, height), interpolation=cv2.INTER_AREA) for plane in planes]
        yield from encode_flow_field(frame_index, resized_planes, config.jpeg_quality)
