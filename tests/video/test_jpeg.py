"""Decoding stored JPEGs at a reduced size."""

import cv2
import pytest

from kinoray.errors import UserError
from kinoray.video.jpeg import decode_jpeg, get_reduction_factor
from tests.support.media import make_texture


@pytest.mark.parametrize(("size_ratio", "expected_factor"), [(0.5, 1), (1.7, 1), (1.75, 2), (4, 4), (100, 8)])
def test_reduction_keeps_most_of_the_target_size(size_ratio, expected_factor):
    assert get_reduction_factor(size_ratio) == expected_factor


@pytest.mark.parametrize(("is_color", "expected_shape"), [(True, (8, 16, 3)), (False, (8, 16))])
def test_reduction_divides_both_sides(is_color, expected_shape):
    _, jpeg = cv2.imencode(".jpg", make_texture(32, 64))
    assert decode_jpeg(jpeg.tobytes(), video_id="a.mp4", reduction_factor=4, is_color=is_color).shape == expected_shape


def test_corrupt_jpeg_error_names_the_video():
    with pytest.raises(UserError, match=r"a\.mp4 is corrupt"):
        decode_jpeg(b"corrupt", video_id="a.mp4")
