"""Encodes decoded frames as JPEGs: resized, upright, with square pixels, tone-mapped and in full-range BT.601."""

import functools
from dataclasses import dataclass
from typing import Any

import av
import cv2
import numpy as np
import simplejpeg
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc, Interpolation, VideoReformatter
from numpy.typing import NDArray

from kinoray.video.files import DecodeError
from kinoray.video.frame_config import MAX_PIXELS, MAX_SIDE, FrameConfig

_MIN_SUBSAMPLED_SIDE = 16

# Values of FFmpeg's AVColorSpace. An untagged video (2) is treated as BT.601, as FFmpeg does.
_BT709_COLORSPACE = 1
_BT601_COLORSPACES = (2, 5, 6)

# The contributions of BT.709's (U, V) to BT.601's Y, U and V.
_BT709_CHROMA_TO_Y = (0.101579, 0.196076)
_BT709_CHROMA_TO_U = (0.989854, -0.110653)
_BT709_CHROMA_TO_V = (-0.072453, 0.983398)

_BT2020_TO_BT709_PRIMARIES = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
_REFERENCE_WHITE_NITS = 203  # from ITU-R BT.2408
_TONE_MAP_KNEE = 0.6  # light above this fraction of reference white is compressed instead of clipped


@dataclass(frozen=True)
class _Orientation:
    """The operations that make a frame upright, in order. A step of -1 flips that axis."""

    is_transposed: bool = False
    row_step: int = 1
    column_step: int = 1


def check_frame_size(width: int, height: int) -> None:
    """Raise `DecodeError` if a frame of `width` × `height` pixels exceeds the size limits."""
    if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise DecodeError(
            f"its frame size {width}×{height} exceeds the limit of {MAX_SIDE:,} pixels per side "
            f"and {MAX_PIXELS:,} pixels in total"
        )


def get_display_size(frame: av.VideoFrame, pixel_aspect_ratio: float) -> tuple[int, int]:
    """Return the (width, height) of `frame` after `pixel_aspect_ratio` and its rotation are applied."""
    width = max(1, round(frame.width * pixel_aspect_ratio))
    height = frame.height
    check_frame_size(width, height)
    return (height, width) if _get_orientation(frame).is_transposed else (width, height)


class FrameEncoder:
    """Encodes the frames of one video as JPEGs of one size.

    Args:
        first_frame: The frame that determines the size and orientation of all frames.
        pixel_aspect_ratio: The displayed width of a source pixel divided by its height.
        config: Gives the maximum short side and the JPEG quality.

    Attributes:
        display_size: The (width, height) at which the source is displayed.
        width: The width of the JPEGs.
        height: The height of the JPEGs.
    """

    def __init__(self, first_frame: av.VideoFrame, pixel_aspect_ratio: float, config: FrameConfig) -> None:
        self.display_size = get_display_size(first_frame, pixel_aspect_ratio)
        scale = min(1, config.short_side / min(self.display_size))
        self.width = max(1, round(self.display_size[0] * scale))
        self.height = max(1, round(self.display_size[1] * scale))
        self._orientation = _get_orientation(first_frame)
        if self._orientation.is_transposed:
            self._unrotated_size = (self.height, self.width)
        else:
            self._unrotated_size = (self.width, self.height)
        self._jpeg_quality = config.jpeg_quality
        # A reformatter caches the swscale context of one conversion.
        self._yuv_reformatter = VideoReformatter()
        self._hdr_reformatter = VideoReformatter()
        self._thumbnail_reformatter = VideoReformatter()

    def encode_frame(self, frame: av.VideoFrame) -> bytes:
        """Return `frame` as a JPEG of `width` × `height` pixels."""
        planes = self._convert_to_planes(self._convert_to_sdr(frame))
        if min(self.width, self.height) < _MIN_SUBSAMPLED_SIDE:
            # simplejpeg infers the subsampling from the planes' shapes, which are ambiguous for tiny frames.
            planes = [cv2.resize(plane, (self.width, self.height)) for plane in planes]
        elif self.width % 2 or self.height % 2:
            # libjpeg-turbo reads up to an even width and height, which would be past the end of the luma plane.
            padded_luma = cv2.copyMakeBorder(planes[0], 0, self.height % 2, 0, self.width % 2, cv2.BORDER_REPLICATE)
            planes[0] = padded_luma[: self.height, : self.width]
        return simplejpeg.encode_jpeg_yuv_planes(*planes, quality=self._jpeg_quality)

    def create_thumbnail(self, frame: av.VideoFrame) -> NDArray[np.uint8]:
        """Return the upright, full-range luma of `frame`, resized to `width` × `height` pixels."""
        gray_frame = self._convert_with_swscale(self._convert_to_sdr(frame), "gray", self._thumbnail_reformatter)
        return self._orient_plane(gray_frame.planes[0]).copy()

    def _convert_to_sdr(self, frame: av.VideoFrame) -> av.VideoFrame:
        if not _is_hdr(frame):
            return frame
        rgb_frame = self._convert_with_swscale(frame, "rgb48le", self._hdr_reformatter)
        return _tone_map_frame(rgb_frame, transfer=frame.color_trc, primaries=frame.color_primaries)

    def _convert_to_planes(self, frame: av.VideoFrame) -> list[NDArray]:
        """Return resized, upright, full-range BT.601 planes: Y, U and V."""
        if not _is_limited_range_yuv420(frame):
            converted = self._convert_with_swscale(frame, "yuv420p", self._yuv_reformatter)
            return [self._orient_plane(plane) for plane in converted.planes]
        is_bt709 = frame.colorspace == _BT709_COLORSPACE
        resized = self._yuv_reformatter.reformat(
            frame, *self._unrotated_size, interpolation=Interpolation.AREA, threads=1
        )
        y, u, v = (self._orient_plane(plane) for plane in resized.planes)
        return _convert_to_jpeg_colorspace(y, u, v, is_bt709=is_bt709)

    def _convert_with_swscale(
        self, frame: av.VideoFrame, pixel_format: str, reformatter: VideoReformatter
    ) -> av.VideoFrame:
        # JPEG implies full-range BT.601, and most video is neither full-range nor BT.601.
        return reformatter.reformat(
            frame,
            *self._unrotated_size,
            format=pixel_format,
            dst_colorspace="ITU601",
            src_color_range=frame.color_range,
            dst_color_range="JPEG",
            interpolation=Interpolation.AREA,
            threads=1,
        )

    def _orient_plane(self, plane: Any) -> NDArray:
        """Return a PyAV plane as an upright array, without copying it if its layout allows."""
        rows = np.frombuffer(plane, np.uint8).reshape(-1, abs(plane.line_size))[: plane.height, : plane.width]
        if plane.line_size < 0:  # stored bottom-up
            rows = rows[::-1]
        if self._orientation.is_transposed:
            rows = rows.T
        upright = rows[:: self._orientation.row_step, :: self._orientation.column_step]
        return upright if upright.strides == (plane.line_size, 1) else np.ascontiguousarray(upright)


def _get_orientation(frame: av.VideoFrame) -> _Orientation:
    """Read the display matrix, which PyAV does not apply."""
    matrix: Any = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return _Orientation()
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()  # x' = ax + cy, y' = bx + dy
    is_transposed = abs(b) > abs(a)
    row_scale, column_scale = (b, c) if is_transposed else (d, a)
    return _Orientation(
        is_transposed=is_transposed,
        row_step=-1 if row_scale < 0 else 1,
        column_step=-1 if column_scale < 0 else 1,
    )


def _is_limited_range_yuv420(frame: av.VideoFrame) -> bool:
    """Return whether `frame` is 8-bit limited-range 4:2:0 in BT.601 or BT.709, as most video is."""
    return (
        frame.format.name == "yuv420p"
        and frame.color_range != ColorRange.JPEG
        and frame.colorspace in (*_BT601_COLORSPACES, _BT709_COLORSPACE)
    )


def _convert_to_jpeg_colorspace(y: NDArray, u: NDArray, v: NDArray, *, is_bt709: bool) -> list[NDArray]:
    """Convert limited-range planes to full-range BT.601, several times faster than swscale does.

    Args:
        y: The luma plane, with values from 16 to 235.
        u: The subsampled blue-difference plane, with values from 16 to 240.
        v: The subsampled red-difference plane, with values from 16 to 240.
        is_bt709: Whether the planes use the BT.709 matrix instead of BT.601.

    Returns:
        The Y, U and V planes, with their shapes unchanged.
    """

    def mix_chroma(u_weight: float, v_weight: float) -> NDArray:
        offset = 128 - 128 * (u_weight + v_weight) * 255 / 224
        return cv2.addWeighted(u, u_weight * 255 / 224, v, v_weight * 255 / 224, offset)

    luma_scale = 255 / 219
    luma_offset = -16 * 255 / 219
    if not is_bt709:
        return [cv2.addWeighted(y, luma_scale, y, 0, luma_offset), mix_chroma(1, 0), mix_chroma(0, 1)]
    luma_correction = cv2.resize(mix_chroma(*_BT709_CHROMA_TO_Y), y.shape[::-1])  # centered on 128
    return [
        cv2.addWeighted(y, luma_scale, luma_correction, 1, luma_offset - 128),
        mix_chroma(*_BT709_CHROMA_TO_U),
        mix_chroma(*_BT709_CHROMA_TO_V),
    ]


def _is_hdr(frame: av.VideoFrame) -> bool:
    """Return whether `frame` uses the PQ or HLG transfer function."""
    return frame.color_trc in (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)


def _tone_map_frame(frame: av.VideoFrame, *, transfer: int, primaries: int) -> av.VideoFrame:
    """Convert an HDR frame to SDR: linear light, BT.709 primaries, highlight roll-off, then gamma 2.4.

    Args:
        frame: A 16-bit RGB frame.
        transfer: The source's transfer function, PQ or HLG, as a `ColorTrc` value.
        primaries: The source's primaries, as a `ColorPrimaries` value. All but BT.709 are treated as BT.2020.

    Returns:
        An 8-bit RGB frame.
    """
    light: NDArray = _build_linear_light_table(transfer)[np.asarray(frame.to_ndarray(), np.uint16)]
    if primaries != ColorPrimaries.BT709:
        light = cv2.transform(light, _BT2020_TO_BT709_PRIMARIES)
    excess = np.maximum(light - _TONE_MAP_KNEE, 0)
    light = np.clip(light, 0, _TONE_MAP_KNEE) + excess / (1 + excess / (1 - _TONE_MAP_KNEE))
    return av.VideoFrame.from_ndarray(cv2.convertScaleAbs(light ** (1 / 2.4), alpha=255), "rgb24")


@functools.cache
def _build_linear_light_table(transfer: int) -> NDArray[np.float32]:
    """Map each 16-bit code value to its luminance as a multiple of reference white (ITU-R BT.2100)."""
    signal = np.linspace(0, 1, 2**16)
    if transfer == ColorTrc.SMPTE2084:  # PQ
        power = signal ** (1 / 78.84375)
        nits = 10_000 * (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (16384 / 2610)
    else:  # HLG, on a 1,000-nit display
        highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        nits = 1000 * np.where(signal <= 0.5, signal**2 / 3, highlights) ** 1.2
    return (nits / _REFERENCE_WHITE_NITS).astype(np.float32)
