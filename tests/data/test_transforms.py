import itertools
from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kinoray.data.clip_spec import CROP_SCALES
from kinoray.data.transforms import CropBox, get_test_crops, render_crops, sample_multiscale_crop
from tests.support.datasets import InMemoryVideo
from tests.support.media import make_texture


@pytest.fixture(scope="module")
def training_crops():
    rng = np.random.default_rng(0)
    return [sample_multiscale_crop(340, 256, CROP_SCALES, True, rng) for _ in range(3000)]


def get_positions(boxes):
    return [(box.left, box.top) for box in boxes]


def test_training_crops_have_published_sizes(training_crops):
    squares = {(side, side) for side in (256, 224, 192, 168)}
    landscape = {(256, 224), (224, 192), (192, 168)}
    portrait = {size[::-1] for size in landscape}
    assert {(box.width, box.height) for box in training_crops} == squares | landscape | portrait


def test_training_crops_have_published_positions(training_crops):
    positions = get_positions(box for box in training_crops if box.width == box.height == 224)
    half_points = set(itertools.product((0, 58, 116), (0, 16, 32)))
    quarter_points = set(itertools.product((29, 87), (8, 24)))
    assert set(positions) == half_points | quarter_points


def test_half_of_training_crops_are_flipped(training_crops):
    assert 0.45 < np.mean([box.flip for box in training_crops]) < 0.55


def test_training_crops_are_not_flipped_when_disabled():
    rng = np.random.default_rng(0)
    assert not any(sample_multiscale_crop(340, 256, CROP_SCALES, False, rng).flip for _ in range(50))


def test_single_test_crop_is_centered():
    assert get_test_crops(340, 256, 0.875, 1) == [CropBox(58, 16, 224, 224)]


def test_three_test_crops_lie_along_long_side():
    assert get_positions(get_test_crops(340, 256, 1, 3)) == [(0, 0), (84, 0), (42, 0)]
    assert get_positions(get_test_crops(256, 340, 1, 3)) == [(0, 0), (0, 84), (0, 42)]


def test_five_test_crops_are_corners_and_center():
    assert get_positions(get_test_crops(340, 256, 0.875, 5)) == [(0, 0), (116, 0), (0, 32), (116, 32), (58, 16)]


def test_ten_test_crops_add_flips():
    five_crops = get_test_crops(340, 256, 0.875, 5)
    assert get_test_crops(340, 256, 0.875, 10) == five_crops + [replace(box, flip=True) for box in five_crops]


@given(st.integers(1, 900), st.integers(1, 900), st.integers(0, 99))
def test_crops_lie_within_frame(width, height, seed):
    training_crop = sample_multiscale_crop(width, height, CROP_SCALES, True, np.random.default_rng(seed))
    for box in (training_crop, *get_test_crops(width, height, 0.875, 10)):
        assert 0 <= box.left < box.left + box.width <= width
        assert 0 <= box.top < box.top + box.height <= height


@pytest.mark.parametrize("size", [200, 128, 60, 30])
@pytest.mark.parametrize("flip", [False, True])
def test_rendered_crop_matches_reference_crop_and_resize(size, flip):
    frame = cv2.resize(make_texture(32, 40), (320, 256), interpolation=cv2.INTER_CUBIC)
    expected = cv2.resize(frame[64:192, 96:256], (size, size), interpolation=cv2.INTER_AREA)
    if flip:
        expected = expected[:, ::-1]
    out = np.empty((1, 1, size, size, 3), np.uint8)
    render_crops(InMemoryVideo([frame]), "rgb", np.array([[[0]]]), [CropBox(96, 64, 160, 128, flip)], out)
    assert np.abs(out[0, 0].astype(int) - expected).mean() < 4
