"""Per-frame gaze from fixation tables and from images."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kinoray.annotations.gaze import FixationTable, check_frame_pairing, read_fixation_image
from kinoray.storage import StoragePath
from kinoray.video.files import DecodeError
from tests.support.media import write_images

# Two viewers look at the pixel (300, 150) and one looks at (0, 0), all from 0 to 1 seconds.
THREE_FIXATIONS = np.array([[0, 1, 300.9, 150], [0, 1, 300, 150], [0, 1, 0, 0]])


@given(
    intervals=st.lists(st.tuples(st.integers(-5, 30), st.integers(0, 12)), min_size=1, max_size=8),
    frame_time=st.integers(0, 40),
)
def test_fixation_includes_its_start_and_excludes_its_end(intervals, frame_time):
    """Times are in tenths of a second, and each fixation's x is its index."""
    rows = sorted((start / 10, start / 10 + duration / 10, x, 1) for x, (start, duration) in enumerate(intervals))
    read_gaze = FixationTable(np.array(rows)).create_reader((16, 4))

    fixations, saliency_map = read_gaze(0, frame_time / 10)

    expected_xs = [x for x, (start, duration) in enumerate(intervals) if start <= frame_time < start + duration]
    assert fixations.points[:, 0].tolist() == expected_xs
    assert (saliency_map is not None) == bool(expected_xs)


@pytest.mark.parametrize(("width", "sigma", "expected_sigma"), [(640, None, 12.74), (1280, None, 25.48), (640, 5, 5)])
def test_saliency_map_is_a_gaussian_around_each_fixation(width, sigma, expected_sigma):
    _, saliency_map = FixationTable(THREE_FIXATIONS, sigma).create_reader((width, 360))(0, 0)
    expected_profile = 255 * np.exp(-((np.arange(100) / expected_sigma) ** 2) / 2)
    np.testing.assert_allclose(saliency_map[150, 300:400], expected_profile, atol=0.51)


def test_saliency_is_proportional_to_the_viewer_count():
    _, saliency_map = FixationTable(THREE_FIXATIONS).create_reader((640, 360))(0, 0)
    assert saliency_map[150, 300] == 255
    assert saliency_map[0, 0] in (127, 128)


def test_every_nonzero_pixel_of_a_lossless_image_is_a_fixation(tmp_path):
    write_images(tmp_path, [np.array([[0, 1], [1, 3]], np.uint8)])
    fixations = read_fixation_image(StoragePath.parse(tmp_path / "0001.png"))
    assert fixations.points.tolist() == [[1, 0], [0, 1], [1, 1]]


def test_pairing_accepts_zero_based_and_one_based_numbering():
    check_frame_pairing(["0.jpg", "1.jpg"], "frames", ["1.png", "2.png"], "maps")


def test_pairing_rejects_other_offsets():
    with pytest.raises(DecodeError, match=r"numbered differently, starting at 6\.png"):
        check_frame_pairing(["1.jpg", "2.jpg"], "frames", ["6.png", "7.png"], "maps")
