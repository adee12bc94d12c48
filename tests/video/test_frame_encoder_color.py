"""Colors survive the conversion to JPEG. The expected values come from the standards' formulas."""

from dataclasses import dataclass

import av
import numpy as np
import pytest
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc

from tests.support.media import decode_video, encode_video

COLORS = np.array([[200, 40, 40], [40, 180, 60], [50, 60, 210], [0, 0, 0], [255, 255, 255], [128, 128, 128]])
HDR_COLORS = np.array([[180, 60, 60], [60, 160, 80], [128, 128, 128], [0, 0, 0]])
PATCH_SIDE = 32
REFERENCE_WHITE_NITS = 203
BT709_TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])


@dataclass(frozen=True)
class ColorMatrix:
    colorspace: int  # FFmpeg's AVColorSpace
    red_weight: float
    blue_weight: float

    def convert_to_yuv(self, rgb):
        """Convert rows of R'G'B' from 0 to 1 to one row each of Y (0 to 1), U and V (-0.5 to 0.5)."""
        y = rgb @ [self.red_weight, 1 - self.red_weight - self.blue_weight, self.blue_weight]
        u = (rgb[:, 2] - y) / (2 - 2 * self.blue_weight)
        v = (rgb[:, 0] - y) / (2 - 2 * self.red_weight)
        return np.stack([y, u, v])


MATRICES = {
    "bt601": ColorMatrix(6, 0.299, 0.114),
    "bt709": ColorMatrix(1, 0.2126, 0.0722),
    "bt2020": ColorMatrix(9, 0.2627, 0.0593),
    "untagged": ColorMatrix(2, 0.299, 0.114),
}


def get_patch_colors(image):
    return image[PATCH_SIDE // 2, PATCH_SIDE // 2 :: PATCH_SIDE].astype(int)


def round_trip_10_bit_patches(
    path, rgb, matrix, is_full_range, transfer=ColorTrc.UNSPECIFIED, primaries=ColorPrimaries.UNSPECIFIED
):
    """Write a lossless 10-bit frame with one patch per row of `rgb`, and return the patches' decoded colors."""
    yuv = matrix.convert_to_yuv(rgb)
    if is_full_range:
        levels = yuv * 1023 + [[0], [512], [512]]
        color_range = ColorRange.JPEG
    else:
        levels = yuv * [[876], [896], [896]] + [[64], [512], [512]]
        color_range = ColorRange.MPEG
    frame = av.VideoFrame(PATCH_SIDE * len(rgb), PATCH_SIDE, "yuv444p10le")
    for plane, values in zip(frame.planes, np.rint(levels).clip(0, 1023).astype(np.uint16), strict=True):
        np.frombuffer(plane, np.uint16).reshape(PATCH_SIDE, -1)[:, : frame.width] = values.repeat(PATCH_SIDE)

    def set_color_tags(stream):
        for target in (stream.cctx, frame):
            target.colorspace = matrix.colorspace
            target.color_range = color_range
            target.color_trc = transfer
            target.color_primaries = primaries

    (image,), _ = decode_video(encode_video(path, [frame], "ffv1", "yuv444p10le", configure_stream=set_color_tags))
    return get_patch_colors(image)


def round_trip_hdr_patches(path, nits, transfer):
    """Encode BT.2020 luminances with the PQ or HLG `transfer` function, and return the decoded SDR colors."""
    if transfer == ColorTrc.SMPTE2084:
        power = (nits / 10_000) ** (2610 / 16384)
        signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    else:
        scene_light = (nits / 1000) ** (1 / 1.2)
        highlights = 0.17883277 * np.log(np.maximum(12 * scene_light - 0.28466892, 1e-9)) + 0.55991073
        signal = np.where(scene_light <= 1 / 12, np.sqrt(3 * scene_light), highlights)
    return round_trip_10_bit_patches(
        path, signal, MATRICES["bt2020"], is_full_range=False, transfer=transfer, primaries=ColorPrimaries.BT2020
    )


@pytest.mark.parametrize("is_full_range", [False, True])
@pytest.mark.parametrize("matrix_name", MATRICES)
def test_colors_are_preserved_for_every_range_and_matrix(tmp_path, matrix_name, is_full_range):
    colors = round_trip_10_bit_patches(tmp_path / "a.mkv", COLORS / 255, MATRICES[matrix_name], is_full_range)
    assert np.abs(colors - COLORS).max() <= 3


@pytest.mark.parametrize("matrix_name", ["bt601", "bt709", "untagged"])
@pytest.mark.parametrize("short_side", [32, 17])
def test_yuv420_fast_path_matches_the_standard(tmp_path, matrix_name, short_side):
    matrix = MATRICES[matrix_name]
    y, u, v = matrix.convert_to_yuv(COLORS / 255)
    frame = av.VideoFrame(PATCH_SIDE * len(COLORS), PATCH_SIDE, "yuv420p")
    for plane, levels in zip(frame.planes, (16 + 219 * y, 128 + 224 * u, 128 + 224 * v), strict=True):
        rows = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)
        rows[:, : plane.width] = np.rint(levels).repeat(plane.width // len(COLORS))

    def set_colorspace(stream):
        stream.cctx.colorspace = matrix.colorspace
        frame.colorspace = matrix.colorspace

    path = encode_video(tmp_path / "a.mkv", [frame], "ffv1", configure_stream=set_colorspace)
    (image,), _ = decode_video(path, short_side=short_side)
    assert np.abs(image[-1, short_side // 2 :: short_side] - COLORS).max() <= 4


def test_h264_colors_are_preserved(tmp_path):
    frame = COLORS.astype(np.uint8).repeat(PATCH_SIDE, axis=0)[None].repeat(PATCH_SIDE, axis=0)
    (image,), _ = decode_video(encode_video(tmp_path / "a.mp4", [frame]))
    assert np.abs(get_patch_colors(image) - COLORS).max() <= 3


@pytest.mark.parametrize("transfer", [ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67], ids=["pq", "hlg"])
def test_tone_mapping_preserves_colors_below_reference_white(tmp_path, transfer):
    nits = REFERENCE_WHITE_NITS * (HDR_COLORS / 255) ** 2.4 @ BT709_TO_BT2020.T
    assert np.abs(round_trip_hdr_patches(tmp_path / "a.mkv", nits, transfer) - HDR_COLORS).max() <= 8


@pytest.mark.parametrize("transfer", [ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67], ids=["pq", "hlg"])
def test_tone_mapping_keeps_highlights_brighter_than_reference_white(tmp_path, transfer):
    nits = np.array([[REFERENCE_WHITE_NITS] * 3, [900] * 3])
    white, highlight = round_trip_hdr_patches(tmp_path / "a.mkv", nits, transfer)[:, 0]
    assert 225 <= white < highlight <= 255
