import numpy as np

from kinoray.visualization.plots import plot_image_rows, truncate_labels
from tests.support.media import decode_rgb


def test_image_rows_are_stacked_unscaled_below_captions():
    red = np.full((20, 100, 3), (255, 0, 0), np.uint8)
    blue = np.full((40, 50, 3), (0, 0, 255), np.uint8)
    plot = decode_rgb(plot_image_rows([("red", red), ("blue", blue)]))
    assert plot.shape == (120, 640, 3)
    np.testing.assert_array_equal(plot[30:50, :100], red)
    np.testing.assert_array_equal(plot[80:, :50], blue)


def test_only_long_labels_are_truncated():
    assert truncate_labels(["jump", "jumping"], max_length=4) == ["jump", "jum…"]
