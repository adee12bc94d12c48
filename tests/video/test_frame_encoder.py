"""The orientation and size of encoded frames."""

import cv2
import numpy as np
import pytest

from kinoray.video.files import DecodeError
from tests.support.media import decode_video, encode_video, get_frame_indices, make_indexed_frames, make_texture


@pytest.fixture(scope="module")
def anamorphic_video(tmp_path_factory):
    """A 48×32 video whose pixels are twice as wide as they are high."""

    def set_pixel_aspect_ratio(stream):
        stream.cctx.sample_aspect_ratio = 2

    path = tmp_path_factory.mktemp("anamorphic") / "a.mp4"
    return encode_video(path, make_indexed_frames(1), configure_stream=set_pixel_aspect_ratio)


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_display_matrix_is_applied(tmp_path, degrees, is_mirrored):
    def set_rotation(stream):
        stream.set_display_rotation(degrees, hflip=is_mirrored)

    frame = cv2.blur(make_texture(32, 64), (7, 7))
    expected = np.rot90(frame, degrees // 90)
    if is_mirrored:
        expected = expected[:, ::-1]

    (image,), metadata = decode_video(encode_video(tmp_path / "a.mov", [frame], configure_stream=set_rotation))

    assert (metadata.height, metadata.width, 3) == image.shape == expected.shape
    assert np.abs(image.astype(int) - expected).mean() < 5


def test_pixels_are_made_square_without_upscaling_the_short_side(anamorphic_video):
    (image,), _ = decode_video(anamorphic_video, short_side=256)
    assert image.shape == (32, 96, 3)


def test_downscaling_preserves_the_display_aspect_ratio(anamorphic_video):
    (image,), _ = decode_video(anamorphic_video, short_side=20)
    assert image.shape == (20, 60, 3)


@pytest.mark.parametrize(("height", "width"), [(1, 1), (1, 40), (2, 2), (3, 5), (17, 19), (16, 33), (4000, 1)])
def test_tiny_and_odd_sizes_are_encoded(tmp_path, height, width):
    path = encode_video(tmp_path / "a.mkv", make_indexed_frames(3, height, width), "ffv1", "yuv444p", level="1")
    frames, _ = decode_video(path)
    assert frames[0].shape == (height, width, 3)
    assert get_frame_indices(frames) == [0, 1, 2]


def test_oversized_frames_are_rejected(tmp_path):
    path = encode_video(tmp_path / "a.mkv", make_indexed_frames(1, height=2, width=16400), "ffv1")
    with pytest.raises(DecodeError, match="16400×2 exceeds the limit"):
        decode_video(path)
