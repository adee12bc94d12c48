"""The settings that turn a video into stored images, and the records of the result."""

from dataclasses import dataclass
from typing import Literal

from kinoray.errors import require

MAX_SIDE = 16384
MAX_PIXELS = 8192 * 8192
MAX_FPS = 1000

FlowMethod = Literal["none", "dis", "tvl1", "given"]


@dataclass(frozen=True)
class FrameConfig:
    """How a video is converted to stored images.

    A dataset's manifest and every model trained on it store these fields under these names, so that prediction
    converts new videos in the same way.

    Attributes:
        short_side: Frames with a longer short side are downscaled to this many pixels. No frame is upscaled.
        fps: The frame rate to resample to, or None to keep each video's frame rate.
        jpeg_quality: The JPEG quality of frames and flow images, from 1 to 100.
        flow: The optical flow method. "given" reads precomputed flow images from an image sequence.
    """

    short_side: int = 256
    fps: float | None = None
    jpeg_quality: int = 85
    flow: FlowMethod = "none"

    def __post_init__(self) -> None:
        require(
            1 <= self.short_side <= MAX_SIDE,
            f"--short-side must be between 1 and {MAX_SIDE}, got {self.short_side}.",
        )
        require(
            self.fps is None or 0 < self.fps <= MAX_FPS,
            f"--fps must be greater than 0 and at most {MAX_FPS}, got {self.fps}.",
        )
        require(
            1 <= self.jpeg_quality <= 100,
            f"--jpeg-quality must be between 1 and 100, got {self.jpeg_quality}.",
        )

    @property
    def computed_flow_method(self) -> FlowMethod:
        """The method for videos without precomputed flow. Published tools precompute it with TV-L1."""
        return "tvl1" if self.flow == "given" else self.flow


@dataclass(frozen=True, slots=True)
class EncodedImage:
    """One row of a shard.

    Attributes:
        kind: "rgb", "flow_x", "flow_y", "fixations" or "map".
        frame: The index of the stored frame that the image belongs to.
        data: The encoded image.
    """

    kind: str
    frame: int
    data: bytes


@dataclass(frozen=True)
class VideoMetadata:
    """Describes a completely decoded video.

    Attributes:
        frame_count: The number of frames after trimming and resampling, including those that were not selected.
        width: The width of the JPEGs.
        height: The height of the JPEGs.
        fps: The output frame rate, or None for an image sequence.
        warning: A problem that did not prevent decoding, such as truncation.
    """

    frame_count: int
    width: int
    height: int
    fps: float | None
    warning: str | None
