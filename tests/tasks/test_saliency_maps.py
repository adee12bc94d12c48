import numpy as np
import pytest

from kinoray.tasks.saliency import interpolate_maps, postprocess_map


def interpolate_values(indexed_values):
    indexed_maps = ((index, np.float32([value])) for index, value in indexed_values)
    return [raw_map.item() for raw_map in interpolate_maps(indexed_maps)]


def test_maps_are_interpolated_linearly():
    assert interpolate_values([(0, 0), (4, 8), (5, 2)]) == [0, 2, 4, 6, 8, 2]


def test_interpolation_uses_the_first_map_of_a_repeated_index():
    assert interpolate_values([(0, 0), (1, 8), (1, 99), (3, 2)]) == [0, 8, 5, 2]


def test_postprocessed_map_has_the_requested_size_and_full_range():
    raw_map = np.zeros((32, 64), np.float32)
    raw_map[8, 48] = 0.01
    saliency_map = postprocess_map(raw_map, size=(128, 48))
    assert (saliency_map.shape, saliency_map.dtype, saliency_map.max()) == ((48, 128), np.uint8, 255)
    assert np.unravel_index(saliency_map.argmax(), saliency_map.shape) == pytest.approx((12, 96), abs=1)
