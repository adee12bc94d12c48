"""Drawing a heatmap over a frame."""

import cv2
import numpy as np
from numpy.typing import NDArray

from kinoray.data.gaze import Heatmap

# Lookup tables, indexed by heatmap value.
_RGB_COLORMAP = cv2.applyColorMap(np.arange(256, dtype=np.uint8)[:, None], cv2.COLORMAP_TURBO)[..., ::-1].copy()
_OPACITIES = 0.65 * np.linspace(0, 1, 256, dtype=np.float32) ** 0.6


def overlay_heatmap(frame: NDArray, heatmap: Heatmap) -> NDArray[np.uint8]:
    """Return the RGB `frame` blended with `heatmap`, which is resized to fit. Where that is 0, `frame` is unchanged."""
    resized = cv2.resize(heatmap, (frame.shape[1], frame.shape[0]))
    opacity = cv2.LUT(resized, _OPACITIES)
    blended = cv2.blendLinear(cv2.applyColorMap(resized, _RGB_COLORMAP), frame, opacity, 1 - opacity)
    return blended.astype(np.uint8, copy=False)
