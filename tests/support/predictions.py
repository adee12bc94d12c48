"""Helpers for the tests of prediction and evaluation."""

import json
import shutil

import cv2
import numpy as np
from matplotlib import colormaps

from kinoray.inference.prediction.timeline_rendering import SCORE_COLORMAP

_MIN_BAR_HEIGHT = 20  # in pixels; a color of the colorbar is far thinner


def copy_model_with_renamed_classes(model_directory, destination, new_names):
    """Copy a model directory to `destination`, and rename its classes according to the mapping `new_names`."""
    shutil.copytree(model_directory, destination)
    config = json.loads((destination / "config.json").read_text())
    config["classes"] = [new_names.get(name, name) for name in config["classes"]]
    (destination / "config.json").write_text(json.dumps(config))
    return destination


def find_timeline_bars(png, score):
    """Return the pixel rows and columns of the bars that have the color of `score` in a timeline plot."""
    image = cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_COLOR_RGB)
    color = np.array(colormaps[SCORE_COLORMAP](float(score))[:3]) * 255
    has_color = np.abs(image - color).max(axis=2) <= 1
    is_bar_column = has_color.sum(axis=0) >= _MIN_BAR_HEIGHT
    return np.flatnonzero(has_color[:, is_bar_column].any(axis=1)), np.flatnonzero(is_bar_column)
