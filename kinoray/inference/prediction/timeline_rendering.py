"""Renders a timeline as a plot, and as captions on its video."""

import functools
from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps, font_manager
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from kinoray.inference.prediction.inputs import InputVideo
from kinoray.inference.prediction.results import TimelineSpan
from kinoray.inference.prediction.video_io import open_annotated_video
from kinoray.storage import StoragePath
from kinoray.video.timestamps import TIMESTAMP_TOLERANCE_SECONDS
from kinoray.visualization.plots import MAX_LABELED_CLASSES, encode_figure, truncate_labels

SCORE_COLORMAP = "viridis_r"
MAX_TITLE_LENGTH = 100
MAX_CAPTIONS_PER_FRAME = 4


def plot_timeline(spans: Sequence[TimelineSpan], duration_seconds: float, title: str) -> bytes:
    """Return a PNG that shows `spans` as bars on a time axis of `duration_seconds`, colored by score.

    Each label has a row, in order of first appearance. Of too many labels, those that last longest are shown.
    """
    spans_by_label = _group_longest_labels(spans)
    row_count = len(spans_by_label)
    colormap = colormaps[SCORE_COLORMAP]
    figure = Figure(figsize=(11, 1.6 + 0.3 * row_count), dpi=120, layout="constrained")
    axes = figure.subplots()
    for row, label_spans in enumerate(spans_by_label.values()):
        intervals = [(span.start_seconds, span.end_seconds - span.start_seconds) for span in label_spans]
        colors = colormap([span.score for span in label_spans])
        axes.broken_barh(intervals, (row - 0.4, 0.8), facecolors=colors)
    axes.set_yticks(range(row_count), truncate_labels(list(spans_by_label)), parse_math=False)
    axes.set(xlim=(0, duration_seconds), ylim=(max(1, row_count) - 0.4, -0.6), xlabel="seconds")
    axes.set_title(title[-MAX_TITLE_LENGTH:], loc="left", parse_math=False)
    figure.colorbar(ScalarMappable(cmap=colormap), ax=axes, label="score", pad=0.01)
    return encode_figure(figure)


def write_captioned_video(spans: Sequence[TimelineSpan], video: InputVideo, path: StoragePath) -> None:
    """Write a copy of `video` to `path`, with the label and score of the current `spans` on each frame.

    `spans` must be ordered by start time.
    """
    upcoming_spans = deque(spans)
    active_spans: list[TimelineSpan] = []
    with open_annotated_video(video, path) as writer:
        for image, seconds in writer.source_frames:
            current_time = seconds + TIMESTAMP_TOLERANCE_SECONDS
            while upcoming_spans and upcoming_spans[0].start_seconds <= current_time:
                active_spans.append(upcoming_spans.popleft())
            active_spans = [span for span in active_spans if span.end_seconds > current_time]
            _draw_captions(image, active_spans[:MAX_CAPTIONS_PER_FRAME])
            writer.write_frame(image, seconds)


def _group_longest_labels(spans: Sequence[TimelineSpan]) -> dict[str, list[TimelineSpan]]:
    spans_by_label: dict[str, list[TimelineSpan]] = defaultdict(list)
    durations: dict[str, float] = defaultdict(float)
    for span in spans:
        spans_by_label[span.label].append(span)
        durations[span.label] += span.end_seconds - span.start_seconds
    longest_labels = sorted(durations, key=lambda label: -durations[label])[:MAX_LABELED_CLASSES]
    return {label: label_spans for label, label_spans in spans_by_label.items() if label in longest_labels}


def _draw_captions(image: NDArray, spans: Sequence[TimelineSpan]) -> None:
    """Draw a line of white text on a darkened band for each span, in place, from the bottom of `image` upward."""
    height, width = image.shape[:2]
    line_height = max(1, height // 10)
    bottom = height
    for span in spans:
        caption = _render_text(f"{span.label}  {span.score:.0%}", width, line_height)[:bottom]
        top = bottom - len(caption)
        image[top:bottom] = np.maximum(image[top:bottom] // 3, caption)
        bottom = top


@functools.lru_cache(MAX_CAPTIONS_PER_FRAME)
def _render_text(text: str, width: int, height: int) -> NDArray[np.uint8]:
    """Return `text` centered in white on black, as an image (height, width, 1)."""
    font_path = font_manager.findfont("DejaVu Sans")  # ships with matplotlib, and covers many scripts
    font_size = max(1, min(0.65 * height, 1.6 * width / len(text)))
    font = ImageFont.truetype(font_path, font_size)
    image = Image.new("L", (width, height))
    single_line = " ".join(text.splitlines())
    ImageDraw.Draw(image).text((width / 2, height / 2), single_line, fill=255, font=font, anchor="mm")
    return np.asarray(image)[..., None]
