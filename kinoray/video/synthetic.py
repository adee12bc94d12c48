"""Renders synthetic videos whose class is a direction of motion, which no single frame reveals."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import av
import cv2
import numpy as np
from numpy.typing import NDArray

DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}  # class name to (x, y)

_VERTEX_SPACING_DEGREES = [10, 90, 120]  # circle, square, triangle


def render_videos(directory: Path, videos_per_class: Mapping[str, int], side: int = 96, frame_count: int = 32) -> None:
    """Write a reproducible set of videos as `<split>/<direction>/<index>.mp4`.

    Args:
        directory: The output directory.
        videos_per_class: The number of videos per direction, by split.
        side: The width and height in pixels.
        frame_count: The number of frames per video.
    """
    rng = np.random.default_rng(0)
    for split, video_count in videos_per_class.items():
        for class_name, direction in DIRECTIONS.items():
            for index in range(video_count):
                frames = render_drifting_shapes(direction, side, frame_count, rng)
                write_video(directory / split / class_name / f"{index:03}.mp4", frames)


def render_drifting_shapes(
    direction: tuple[int, int], side: int, frame_count: int, rng: np.random.Generator
) -> NDArray[np.uint8]:
    """Render shapes that move over a static background. They wrap around, so their position reveals nothing.

    Args:
        direction: The (x, y) direction of motion.
        side: The width and height in pixels.
        frame_count: The number of frames.
        rng: Draws the background, the shapes and the speed.

    Returns:
        RGB frames of shape (frame_count, side, side, 3).
    """
    # The texture gives each video a scene of its own. Smooth backgrounds with similar shapes would be grouped.
    background_colors = rng.integers(0, 110, (12, 12, 3), np.uint8)
    background = cv2.resize(background_colors, (side, side), interpolation=cv2.INTER_CUBIC)
    shapes = np.zeros((side, side, 3), np.uint8)
    for _ in range(rng.integers(6, 12)):
        radius = int(side * rng.uniform(0.05, 0.11))
        color = rng.integers(110, 256, 3).tolist()
        rotation_degrees = int(rng.integers(360))
        vertex_spacing = int(rng.choice(_VERTEX_SPACING_DEGREES))
        vertices = cv2.ellipse2Poly((radius, radius), (radius, radius), rotation_degrees, 0, 360, vertex_spacing)
        # Each shape is drawn in the top left corner, after the earlier shapes have been shifted at random.
        shapes = np.roll(shapes, rng.integers(side, size=2).tolist(), (0, 1))
        cv2.fillConvexPoly(shapes, np.array(vertices), color)
    velocity = np.array(direction[::-1]) * side * rng.uniform(0.008, 0.016)  # rows and columns per frame
    offsets = [np.rint(velocity * index).astype(int) for index in range(frame_count)]
    foreground = np.array([np.roll(shapes, offset, (0, 1)) for offset in offsets])
    return np.where(foreground > 0, foreground, background)


def write_video(path: Path, frames: Iterable[NDArray[np.uint8]], fps: int = 25) -> None:
    """Encode the RGB `frames` as H.264 at `fps` and write them to `path`, creating its parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", fps, {"preset": "veryfast", "crf": "18", "threads": "1"})
        for index, frame in enumerate(frames):
            if index == 0:
                stream.cctx.height, stream.cctx.width = frame.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
