"""The results of `kinoray evaluate` and `kinoray score`, and the files that they are written to."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from kinoray.errors import require
from kinoray.storage import StoragePath
from kinoray.tables import has_header, write_csv

if TYPE_CHECKING:
    from kinoray.tasks.classification_metrics import LabeledPredictions  # imports torch

SCORES_FILENAME = "scores.csv"
CLASSES_FILENAME = "classes.csv"
CONFUSION_FILENAME = "confusion.csv"
THRESHOLDS_FILENAME = "thresholds.csv"
REVIEW_FILENAME = "review.csv"
VIDEOS_FILENAME = "videos.csv"
MISCLASSIFIED_PLOT_FILENAME = "mistakes.png"

MAX_DENSE_CONFUSION_CLASSES = 500  # in the `--json` output
THRESHOLDS = (0.01, *(step / 20 for step in range(1, 20)), 0.99)

_VIDEO_COLUMNS = ["video", "true_label", "predicted_label"]
_REVIEW_COLUMNS = [
    *_VIDEO_COLUMNS,
    "true_label_probability",
    "alternative_label",
    "alternative_probability",
    "label_error_score",
]
_THRESHOLD_COLUMNS = [
    "class",
    "threshold",
    "true_positives",
    "false_positives",
    "false_negatives",
    "precision",
    "recall",
    "f1",
]

# The start of each table's header, by which a file from an earlier evaluation is recognized. Where there are two,
# kinoray 0.2.0 wrote the second.
_HEADER_PREFIXES = {
    SCORES_FILENAME: ["video,true_label,predicted_label,", "video,label,predicted,"],
    CLASSES_FILENAME: ["name,videos,top1,"],
    CONFUSION_FILENAME: ["true_label,predicted_label,videos", "label,"],
    THRESHOLDS_FILENAME: [",".join(_THRESHOLD_COLUMNS)],
    # Columns after these hold a user's own review, which must not be overwritten.
    REVIEW_FILENAME: [",".join(_REVIEW_COLUMNS) + line_end for line_end in "\r\n"],
    VIDEOS_FILENAME: ["video,frames,nss,"],
}


@dataclass(frozen=True, kw_only=True)
class ClassificationResult:
    """The evaluation of a classifier or an ensemble.

    Attributes:
        summary: The result of `summarize_predictions` and `add_holdout_keys`.
        predictions: The logits and the labels of the evaluated videos, for the model's classes.
        video_ids: The video in each row of `predictions`.
        confusion_counts: The result of `count_confusions`.
        plots: PNG images by file name.
    """

    summary: dict[str, Any]
    predictions: LabeledPredictions
    video_ids: list[str]
    confusion_counts: list[dict[str, Any]]
    plots: dict[str, bytes]

    @cached_property
    def class_records(self) -> list[dict[str, Any]]:
        """Each class's object in the `--json` output, which is also its row in classes.csv.

        "mistaken_for" is the most frequent other prediction for the videos of the class. Undefined values are None.
        """
        most_confused_classes: dict[str, str] = {}
        for cell in sorted(self.confusion_counts, key=lambda cell: -cell["videos"]):
            if cell["predicted_label"] != cell["true_label"]:
                most_confused_classes.setdefault(cell["true_label"], cell["predicted_label"])

        class_metrics = self.predictions.class_metrics._asdict()
        records = []
        for index, name in enumerate(self.predictions.classes):
            metrics = {key: _replace_nan(values[index]) for key, values in class_metrics.items()}
            records.append(
                {
                    "name": name,
                    "videos": int(self.predictions.video_counts[index]),
                    "top1": metrics["top1"],
                    "mistaken_for": most_confused_classes.get(name),
                    **metrics,
                }
            )
        return records

    def to_json(self) -> dict[str, Any]:
        """Return the `--json` output."""
        values = self.summary | {"classes": self.class_records, "confusion_counts": self.confusion_counts}
        classes = self.predictions.classes
        if len(classes) <= MAX_DENSE_CONFUSION_CLASSES:
            rows = {name: dict.fromkeys(classes, 0) for name in classes}
            for cell in self.confusion_counts:
                rows[cell["true_label"]][cell["predicted_label"]] = cell["videos"]
            values["confusion"] = [list(row.values()) for row in rows.values()]
        return values

    def write_files(self, directory: StoragePath) -> None:
        """Write the tables and plots into `directory`, replacing those of an earlier evaluation."""
        write_csv(directory / SCORES_FILENAME, [*_VIDEO_COLUMNS, *self.predictions.classes], self._iterate_score_rows())
        write_csv(directory / REVIEW_FILENAME, _REVIEW_COLUMNS, self._iterate_review_rows())
        write_csv(directory / THRESHOLDS_FILENAME, _THRESHOLD_COLUMNS, self._iterate_threshold_rows())
        _write_records(directory / CLASSES_FILENAME, self.class_records)
        _write_records(directory / CONFUSION_FILENAME, self.confusion_counts)

        stale_plot = directory / MISCLASSIFIED_PLOT_FILENAME
        if stale_plot.is_file():  # it is not overwritten if this model misclassifies nothing
            stale_plot.delete()
        for filename, png in self.plots.items():
            (directory / filename).write_bytes(png)

    def _get_video_cells(self, row: int) -> list[str]:
        predictions = self.predictions
        predicted_class = predictions.classes[predictions.top_classes[row]]
        return [self.video_ids[row], predictions.format_labels(row, "|"), predicted_class]

    def _iterate_score_rows(self) -> Iterator[list[str]]:
        for row, probabilities in enumerate(self.predictions.probabilities):
            yield [*self._get_video_cells(row), *(f"{probability:.8g}" for probability in probabilities.tolist())]

    def _iterate_review_rows(self) -> Iterator[list[object]]:
        """Yield the videos in descending order of the margin by which another class is more probable than a label."""
        labels = self.predictions.labels
        probabilities = self.predictions.probabilities
        label_probabilities = probabilities.min(axis=1, where=labels, initial=1)
        alternative_probabilities = probabilities.max(axis=1, where=~labels, initial=0)
        margins = alternative_probabilities - label_probabilities
        for row in np.argsort(-margins, kind="stable").tolist():
            alternative_index = np.where(labels[row], -1, probabilities[row]).argmax()
            yield [
                *self._get_video_cells(row),
                _round_cell(label_probabilities[row]),
                None if labels[row].all() else self.predictions.classes[alternative_index],
                _round_cell(alternative_probabilities[row]),
                _round_cell(margins[row]),
            ]

    def _iterate_threshold_rows(self) -> Iterator[list[object]]:
        """For each class that has videos, yield the result of accepting it wherever it exceeds each of `THRESHOLDS`."""
        predictions = self.predictions
        for index in np.flatnonzero(predictions.video_counts):
            is_accepted = predictions.probabilities[:, index] > np.array(THRESHOLDS)[:, None]
            video_count = int(predictions.video_counts[index])
            accepted_counts = is_accepted.sum(axis=1).tolist()
            correct_counts = is_accepted[:, predictions.labels[:, index]].sum(axis=1).tolist()
            for threshold, accepted_count, correct_count in zip(
                THRESHOLDS, accepted_counts, correct_counts, strict=True
            ):
                yield [
                    predictions.classes[index],
                    threshold,
                    correct_count,
                    accepted_count - correct_count,
                    video_count - correct_count,
                    _round_cell(correct_count / accepted_count) if accepted_count else None,
                    _round_cell(correct_count / video_count),
                    _round_cell(2 * correct_count / (accepted_count + video_count)),
                ]


@dataclass(frozen=True)
class SaliencyResult:
    """The evaluation of saliency maps. `summary` is the result of `summarize_scores`."""

    summary: dict[str, Any]

    def to_json(self) -> dict[str, Any]:
        """Return the `--json` output."""
        return self.summary

    def write_files(self, directory: StoragePath) -> None:
        """Write the table of per-video metrics into `directory`."""
        _write_records(directory / VIDEOS_FILENAME, self.summary["per_video"])


@dataclass(frozen=True)
class Evaluation:
    """A result, and the words that distinguish its test protocol in MLflow, such as ["sparse", "3-crop"]."""

    result: ClassificationResult | SaliencyResult
    protocol: list[str]


def check_results_directory(directory: StoragePath) -> None:
    """Raise `UserError` unless results can be written into `directory` without overwriting unrelated files.

    This prevents a mistyped --out from replacing a user's own table with the same name, such as classes.csv.
    """
    directory.check_persistent()
    require(not directory.is_file(), f"--out {directory} is a file. Set --out to a directory.")
    for filename, header_prefixes in _HEADER_PREFIXES.items():
        path = directory / filename
        require(
            not path.is_file() or has_header(path, *header_prefixes),
            f"{path} already exists and was not written by an evaluation, or its columns were edited. "
            "Set --out to a different directory.",
        )


def _write_records(path: StoragePath, records: list[dict[str, Any]]) -> None:
    """Write `records`, which all have the same keys, as a CSV file with a column for each key."""
    write_csv(path, list(records[0]), (record.values() for record in records))


def _replace_nan(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def _round_cell(value: float) -> float:
    return round(float(value), 6)
