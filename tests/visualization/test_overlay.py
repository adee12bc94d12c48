import numpy as np

from kinoray.visualization.overlay import overlay_heatmap


def test_overlay_tints_only_hot_region():
    frame = np.full((8, 40, 3), 100, np.uint8)
    overlay = overlay_heatmap(frame, np.array([[0, 0, 255, 255]], np.uint8))
    np.testing.assert_array_equal(overlay[:, :10], frame[:, :10])
    red, green, blue = overlay[0, -1]
    assert red > 100 > max(green, blue)
