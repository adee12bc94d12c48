"""PNG plots: classification results, rows of video frames, and a contact sheet of training clips."""

import io
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from kinoray.data.clip_spec import ClipSpec
from kinoray.data.dataset import Dataset, StoredVideo
from kinoray.data.gaze import get_fixated_frames, read_saliency_map
from kinoray.data.input_spec import View
from kinoray.data.sampling import sample_test_frames
from kinoray.data.window_spec import render_window
from kinoray.video.jpeg import decode_jpeg
from kinoray.visualization.overlay import overlay_heatmap

# The layout of `plot_image_rows`, in pixels.
_DPI = 100
_MIN_WIDTH = 640
_CAPTION_HEIGHT = 30
_CAPTION_LEFT = 4
_CAPTION_BASELINE = 22  # below the top of its row

_MAX_CAPTION_LENGTH = 150

MAX_LABELED_CLASSES = 60  # class names on an axis
MAX_ANNOTATED_CLASSES = 20  # in a confusion matrix that shows a count in each cell
THUMBNAIL_COUNT = 8
MAX_THUMBNAIL_SIZE = (160, 120)  # width, height

MAX_VIDEOS = 8
MAX_SEGMENTS_PER_ROW = 8
GAZE_FRAMES_PER_ROW = 5
ROW_HEIGHT = 160
GAZE_FRAME_WIDTH = 256

_Confusions = Mapping[tuple[str, str], int]  # video counts by true and predicted class, without zeros


def encode_figure(figure: Figure) -> bytes:
    """Return `figure` as a PNG file."""
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()


def plot_image_rows(rows: Sequence[tuple[str, NDArray]]) -> bytes:
    """Return a PNG file of `rows`, which are pairs of a caption and an RGB image, stacked vertically and unscaled."""
    width = max(_MIN_WIDTH, *(image.shape[1] for _, image in rows))
    height = sum(_CAPTION_HEIGHT + len(image) for _, image in rows)
    figure = Figure(figsize=(width / _DPI, height / _DPI), dpi=_DPI)
    y = height  # Figure coordinates start at the bottom.
    for caption, image in rows:
        position = (_CAPTION_LEFT / width, (y - _CAPTION_BASELINE) / height)
        figure.text(*position, caption[:_MAX_CAPTION_LENGTH], fontsize=9, parse_math=False)
        y -= _CAPTION_HEIGHT + len(image)
        figure.figimage(image, 0, y)
    return encode_figure(figure)


def truncate_labels(labels: Sequence[str], max_length: int = 30) -> list[str]:
    """Return `labels`, with each one longer than `max_length` characters cut to that length with an ellipsis."""
    return [label if len(label) <= max_length else label[: max_length - 1] + "…" for label in labels]


def plot_classification_results(details: Mapping[str, Any], dataset: Dataset, title: str) -> dict[str, bytes]:
    """Return PNG files by file name.

    Args:
        details: The result of `compute_plot_data`, or the content of a run's validation.json.
        dataset: The dataset that the misclassified videos are in.
        title: The title of the plots.
    """
    confusions = _read_confusions(details)
    video_counts: Counter[str] = Counter()
    for (true_class, _), count in confusions.items():
        video_counts[true_class] += count
    plots = {
        "confusion.png": _plot_confusion_matrix(confusions, video_counts, details["classes"], title),
        "classes.png": _plot_class_accuracy(confusions, video_counts, title),
    }
    if "precision_recall" in details:
        curves = details["precision_recall"]
        plots["precision_recall.png"] = _plot_precision_recall(curves, len(video_counts), title)
        plots["calibration.png"] = _plot_calibration(details["calibration"], title)
    if details.get("mistakes"):
        plots["mistakes.png"] = _plot_misclassifications(details["mistakes"], dataset)
    return plots


def _read_confusions(details: Mapping[str, Any]) -> _Confusions:
    if "confusion_counts" in details:
        return {(cell["true_label"], cell["predicted_label"]): cell["videos"] for cell in details["confusion_counts"]}
    classes = details["classes"]  # kinoray 0.2.0 stored a dense matrix
    matrix = np.array(details["confusion"])
    return {(classes[row], classes[column]): int(matrix[row, column]) for row, column in np.argwhere(matrix)}


def _select_confused_classes(confusions: _Confusions, classes: Sequence[str]) -> list[str]:
    """Return up to `MAX_LABELED_CLASSES` of `classes`, in order: those in the most frequent misclassifications."""
    if len(classes) <= MAX_LABELED_CLASSES:
        return list(classes)
    selected: set[str] = set()
    for pair in sorted(confusions, key=lambda pair: (pair[0] == pair[1], -confusions[pair])):
        if len(selected.union(pair)) <= MAX_LABELED_CLASSES:
            selected.update(pair)
    return [name for name in classes if name in selected]


def _plot_confusion_matrix(
    confusions: _Confusions, video_counts: Counter[str], all_classes: Sequence[str], title: str
) -> bytes:
    classes = _select_confused_classes(confusions, all_classes)
    if len(classes) < len(all_classes):
        title += f"\nthe {len(classes)} most confused of {len(all_classes):,} classes"
    confusion = np.array([[confusions.get((row, column), 0) for column in classes] for row in classes])
    fractions = confusion / np.array([[max(video_counts[name], 1)] for name in classes])
    side_inches = min(14, 3.5 + 0.35 * len(classes))
    figure = Figure(figsize=(side_inches + 1, side_inches), dpi=120, layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, label="fraction of the true class", shrink=0.7)
    axes.set(xlabel="predicted class", ylabel="true class", title=title)
    labels = truncate_labels(classes)
    axes.set_xticks(range(len(labels)), labels, rotation=45, ha="right", rotation_mode="anchor", parse_math=False)
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    if len(classes) <= MAX_ANNOTATED_CLASSES:
        for row, column in np.argwhere(confusion).tolist():
            color = "white" if fractions[row, column] > 0.5 else "black"
            axes.text(column, row, str(confusion[row, column]), ha="center", va="center", color=color)
    return encode_figure(figure)


def _plot_class_accuracy(confusions: _Confusions, video_counts: Counter[str], title: str) -> bytes:
    """Plot one bar for each class that has videos, the least accurate first."""
    correct_counts = {name: confusions.get((name, name), 0) for name in video_counts}
    ranking = sorted(video_counts, key=lambda name: correct_counts[name] / video_counts[name])
    plotted = ranking[:MAX_LABELED_CLASSES]
    positions = range(len(plotted))

    figure = Figure(figsize=(7, 1.2 + 0.25 * len(plotted)), dpi=120, layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(positions, [100 * correct_counts[name] / video_counts[name] for name in plotted])
    bar_labels = [f"{correct_counts[name]} of {video_counts[name]}" for name in plotted]
    axes.bar_label(bars, bar_labels, padding=3, fontsize=8)
    axes.set_yticks(positions, truncate_labels(plotted), parse_math=False)
    x_label = "top-1 accuracy (%)"
    if len(plotted) < len(ranking):
        x_label += f" of the {len(plotted)} least accurate of {len(ranking)} classes"
    axes.set(xlim=(0, 115), xticks=range(0, 101, 20), ylim=(len(plotted) - 0.4, -0.6), xlabel=x_label, title=title)
    return encode_figure(figure)


def _create_unit_axes(figure: Figure, x_label: str, y_label: str, title: str) -> Axes:
    """Add axes to `figure` that range from 0 to 1 in both directions."""
    axes = figure.subplots()
    axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.08), xlabel=x_label, ylabel=y_label, title=title)
    axes.grid(alpha=0.3)
    return axes


def _plot_precision_recall(curves: Sequence[Mapping[str, Any]], class_count: int, title: str) -> bytes:
    """Plot `curves`, which are those of the classes with the lowest average precision out of `class_count`."""
    figure = Figure(figsize=(9, 5), dpi=120, layout="constrained")
    axes = _create_unit_axes(figure, "recall", "precision", title)
    lines = [axes.plot(curve["recall"], curve["precision"], drawstyle="steps-post", alpha=0.8)[0] for curve in curves]
    names = truncate_labels([curve["class"] for curve in curves])
    labels = [f"{curve['average_precision']:.0%}  {name}" for curve, name in zip(curves, names, strict=True)]
    legend_title = "average precision"
    if len(curves) < class_count:
        legend_title += f",\nlowest {len(curves)} of {class_count:,} classes"
    legend = figure.legend(lines, labels, title=legend_title, loc="outside right center")
    for text in legend.get_texts():
        text.set_parse_math(False)
    return encode_figure(figure)


def _plot_calibration(bins: Sequence[Mapping[str, Any]], title: str) -> bytes:
    """Plot a reliability diagram: each of `bins` is a point that is labeled with its number of predictions."""
    counts, probabilities, accuracies = ([item[key] for item in bins] for key in ("count", "probability", "accuracy"))
    calibration_error = np.average(np.abs(np.subtract(accuracies, probabilities)), weights=counts)
    figure = Figure(figsize=(6, 6), dpi=120, layout="constrained")
    title += f"\nexpected calibration error {calibration_error:.1%}"
    axes = _create_unit_axes(figure, "predicted probability", "fraction correct", title)
    axes.plot([0, 1], [0, 1], "--", color="gray", label="perfect calibration")
    axes.plot(probabilities, accuracies, "o-", label="model, with the number of predictions")
    for count, *point in zip(counts, probabilities, accuracies, strict=True):
        axes.annotate(f"{count:,}", (point[0], point[1]), (0, 7), textcoords="offset points", ha="center", fontsize=8)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return encode_figure(figure)


def _plot_misclassifications(misclassifications: Sequence[Mapping[str, Any]], dataset: Dataset) -> bytes:
    rows = []
    for item in misclassifications:
        caption = f"{item['label']}, predicted as {item['predicted']} ({item['score']:.0%}): {item['video']}"
        rows.append((caption, _render_thumbnails(dataset[item["number"]])))
    return plot_image_rows(rows)


def _render_thumbnails(video: StoredVideo) -> NDArray:
    """Return evenly spaced frames of `video`, side by side."""
    stored_indices = video.stored_frame_indices
    (positions,) = sample_test_frames("sparse", len(stored_indices), THUMBNAIL_COUNT)
    jpegs = video.read_images("rgb", [stored_indices[position] for position in positions])
    scale = min(max_side / side for max_side, side in zip(MAX_THUMBNAIL_SIZE, video.size, strict=True))
    size = [max(1, round(side * scale)) for side in video.size]
    frames = (decode_jpeg(jpeg, video_id=video.id) for jpeg in jpegs)
    return np.hstack([cv2.resize(frame, size, interpolation=cv2.INTER_AREA) for frame in frames])


def plot_contact_sheet(dataset: Dataset) -> bytes:
    """Return a PNG file of videos spaced evenly over `dataset`.

    A video gets a row with one training clip, and another with its flow if it has any. A video with gaze gets a
    row of whole frames with their saliency maps instead.
    """
    manifest = dataset.manifest
    spec = ClipSpec(
        sampling="dense" if manifest.sampling == "dense" else "sparse",
        num_segments=manifest.num_segments or MAX_SEGMENTS_PER_ROW,
        crop_size=ROW_HEIGHT,
    )
    rows: list[tuple[str, NDArray]] = []
    for video_index in np.unique(np.linspace(0, len(dataset) - 1, MAX_VIDEOS).astype(int)).tolist():
        video = dataset[video_index]
        if video.entry.gaze:
            rows.append((f"gaze: {video.id}", _render_gaze_row(video)))
            continue
        rng = np.random.default_rng(video_index)
        view = spec.sample_train_view(video, rng, flip=False, has_all_frames=manifest.has_all_frames)
        labels = ", ".join(manifest.classes[label] for label in video.entry.labels) or "no label"
        rows.append((f"{labels}: {video.id}", _render_clip_row(spec, video, view)))
        if video.entry.flow:
            flow_stacks = _render_clip_row(replace(spec, modality="Flow"), video, view)
            rows.append(("optical flow: hue is direction, saturation is speed", _colorize_flow(flow_stacks[..., :2])))
    return plot_image_rows(rows)


def _render_clip_row(spec: ClipSpec, video: StoredVideo, view: View) -> NDArray[np.uint8]:
    (clip,) = spec.render_test_views(video, [view])["clips"]
    return np.concatenate(clip[:MAX_SEGMENTS_PER_ROW], axis=1)


def _render_gaze_row(video: StoredVideo) -> NDArray[np.uint8]:
    fixated_frames = get_fixated_frames(video)
    positions = np.linspace(0, len(fixated_frames) - 1, GAZE_FRAMES_PER_ROW).astype(int)
    window = np.empty((1, ROW_HEIGHT, GAZE_FRAME_WIDTH, 3), np.uint8)
    overlays = []
    for frame_index in fixated_frames[positions].tolist():
        render_window(video, frame_index, window)
        overlays.append(overlay_heatmap(window[0], read_saliency_map(video, frame_index)))
    return np.concatenate(overlays, axis=1)


def _colorize_flow(quantized_flow: NDArray[np.uint8]) -> NDArray:
    """Convert a (height, width, 2) flow field to RGB in [0, 1]. Pixels without motion are white."""
    x, y = np.moveaxis(quantized_flow - np.float32(127.5), -1, 0)
    speed, angle = cv2.cartToPolar(x, y, angleInDegrees=True)
    saturation = np.clip((speed - 1) / max(8, float(np.percentile(speed, 99.5))), 0, 1)
    return cv2.cvtColor(np.dstack([angle, saturation, np.ones_like(angle)]), cv2.COLOR_HSV2RGB).clip(0, 1)
