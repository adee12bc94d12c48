"""The metrics of a classifier, their confidence intervals, and the data of its plots.

Time and memory grow with videos × classes. No array has the shape (classes, classes).
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kinoray.errors import format_truncated_list
from kinoray.tasks.holdout import Holdout
from kinoray.tasks.intervals import GroupJackknife, compute_proportion_interval, divide_or_nan

MULTI_LABEL_THRESHOLD = 0.5
CALIBRATION_BIN_COUNT = 10
MAX_CURVE_CLASSES = 10
MAX_CURVE_POINTS = 200

Logits = NDArray[np.float32]  # (videos, classes)
LabelMatrix = NDArray[np.bool_]  # (videos, classes), True for each class of a video

# The metrics that are a mean over classes, and the field of `ClassMetrics` that each averages.
_MACRO_METRICS = {"mean_class": "top1", "macro_f1": "f1", "roc_auc": "roc_auc", "map": "average_precision"}


class ClassMetrics(NamedTuple):
    """One value for each class. It is NaN for a class without videos, and wherever else a metric is undefined."""

    top1: NDArray[np.float64]
    precision: NDArray[np.float64]
    recall: NDArray[np.float64]
    f1: NDArray[np.float64]
    roc_auc: NDArray[np.float64]
    average_precision: NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class LabeledPredictions:
    """A classifier's finite `logits` for some videos, and their `labels`. The columns of both are `classes`."""

    logits: Logits
    labels: LabelMatrix
    classes: list[str]
    multi_label: bool = False

    def select_videos(self, mask: NDArray[np.bool_]) -> LabeledPredictions:
        """Return the predictions for the videos where `mask` is True."""
        return replace(self, logits=self.logits[mask], labels=self.labels[mask])

    @cached_property
    def probabilities(self) -> NDArray[np.float64]:
        """The probabilities (videos, classes)."""
        return compute_probabilities(self.logits, self.multi_label)

    @cached_property
    def top_classes(self) -> NDArray[np.int64]:
        """The index of each video's highest logit. The lower class index wins a tie."""
        return self.logits.argmax(axis=1)

    @cached_property
    def is_correct(self) -> NDArray[np.bool_]:
        """For each video, whether its top class is one of its labels."""
        return self.labels[np.arange(len(self.labels)), self.top_classes]

    @cached_property
    def predicted_labels(self) -> LabelMatrix:
        """Each video's top class, or with `multi_label` its classes above `MULTI_LABEL_THRESHOLD`."""
        if self.multi_label:
            return self.probabilities > MULTI_LABEL_THRESHOLD
        return self.top_classes[:, None] == np.arange(len(self.classes))

    @cached_property
    def video_counts(self) -> NDArray[np.int64]:
        """The number of videos with each class as a label."""
        return self.labels.sum(axis=0)

    @cached_property
    def class_metrics(self) -> ClassMetrics:
        """The metrics of each class against all others."""
        from scipy.sparse import csr_array
        from sklearn.metrics import average_precision_score, precision_recall_fscore_support, roc_auc_score

        precision, recall, f1, _ = precision_recall_fscore_support(
            csr_array(self.labels), csr_array(self.predicted_labels), average=None, zero_division=np.nan
        )
        roc_auc = np.full(len(self.classes), np.nan)
        average_precision = np.full(len(self.classes), np.nan)
        for index in np.flatnonzero(self.video_counts):
            is_positive = self.labels[:, index]
            average_precision[index] = average_precision_score(is_positive, self.probabilities[:, index])
            if not is_positive.all():
                roc_auc[index] = roc_auc_score(is_positive, self.probabilities[:, index])
        return ClassMetrics(
            top1=divide_or_nan(self.labels[self.is_correct].sum(axis=0), self.video_counts),
            precision=precision,
            recall=recall,
            f1=np.where(self.video_counts > 0, f1, np.nan),
            roc_auc=roc_auc,
            average_precision=average_precision,
        )

    def format_labels(self, row: int, separator: str) -> str:
        """Return the names of the labels of the video in `row`, joined by `separator`."""
        return separator.join(self.classes[index] for index in np.flatnonzero(self.labels[row]))


def compute_probabilities(logits: Logits, multi_label: bool) -> NDArray[np.float64]:
    """Return the softmax of `logits` over the last axis, or with `multi_label` their sigmoid, in double precision."""
    values = torch.from_numpy(logits).double()
    return (values.sigmoid() if multi_label else values.softmax(-1)).numpy()


def compute_top_k_hits(logits: Logits, labels: LabelMatrix, k: int) -> NDArray[np.bool_]:
    """Return, for each video, whether a label is among its `k` highest logits. The lower class index wins a tie."""
    top_classes = np.argsort(-logits, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(labels, top_classes, axis=1).max(axis=1)


def compute_scores(predictions: LabeledPredictions, group_ids: NDArray[np.integer]) -> dict[str, Any]:
    """Return the numbers of "videos" and "groups", and each metric with its interval under `<metric>_ci`.

    `group_ids` has one entry per video. The macro averages cover the classes that have videos. "roc_auc" and its
    interval are None if all videos have the same labels.
    """
    jackknife = GroupJackknife(group_ids)
    scores: dict[str, Any] = {"videos": len(group_ids), "groups": jackknife.group_count}

    top5_hits = compute_top_k_hits(predictions.logits, predictions.labels, k=5)
    for name, hits in {"top1": predictions.is_correct, "top5": top5_hits}.items():
        scores[name] = float(hits.mean())
        replicates = jackknife.compute_means(hits)
        scores[f"{name}_ci"] = compute_proportion_interval(scores[name], replicates, jackknife.count_effective_groups())

    # The few groups of a rare class weigh as much in a macro average as the many groups of a common one.
    effective_group_count = jackknife.count_effective_groups(compute_balanced_weights(predictions.labels))
    class_replicates = resample_class_metrics(predictions, jackknife)
    for name, field_name in _MACRO_METRICS.items():
        value = float(_average_classes(getattr(predictions.class_metrics, field_name)))
        if np.isnan(value):
            scores[name] = scores[f"{name}_ci"] = None
            continue
        scores[name] = value
        replicates = _average_classes(class_replicates[field_name])
        scores[f"{name}_ci"] = compute_proportion_interval(value, replicates, effective_group_count)
    return scores


def summarize_predictions(predictions: LabeledPredictions, holdout: Holdout) -> dict[str, Any]:
    """Return `compute_scores` for the videos of `holdout`, and what is needed to interpret the scores.

    "unshared" has the scores on the videos that share nothing with the training split, if only some of them do.
    "notes" are sentences about the predictions. They do not repeat the notes of `holdout`.
    """
    classes = predictions.classes
    video_counts = predictions.video_counts
    unshared_scores = None
    if holdout.is_unshared.any() and not holdout.is_unshared.all():
        unshared_predictions = predictions.select_videos(holdout.is_unshared)
        unshared_scores = compute_scores(unshared_predictions, holdout.group_ids[holdout.is_unshared])

    notes = []
    only_predicted_class = _find_only_predicted_class(predictions)
    if only_predicted_class is not None:
        notes.append(f"The model predicts only one class: {only_predicted_class}.")
    missing_classes = [classes[index] for index in np.flatnonzero(video_counts == 0)]
    if missing_classes:
        covered_class_count = len(classes) - len(missing_classes)
        notes.append(
            f"Mean class accuracy and the other means over classes cover {covered_class_count:,} of {len(classes):,} "
            f"classes. The split has no videos of {format_truncated_list(missing_classes)}."
        )
    return compute_scores(predictions, holdout.group_ids) | {
        "majority_baseline": float(video_counts.max() / len(predictions.labels)),
        "majority_class": classes[video_counts.argmax()],
        "missing_classes": len(missing_classes),
        "only_predicted_class": only_predicted_class,
        "unshared": unshared_scores,
        "notes": notes,
    }


def compute_balanced_weights(labels: LabelMatrix) -> NDArray:
    """Return one weight per video, such that the weights of each class sum to 1."""
    rows, class_indices = np.nonzero(labels)
    return np.bincount(rows, weights=1 / labels.sum(axis=0)[class_indices], minlength=len(labels))


def resample_class_metrics(predictions: LabeledPredictions, jackknife: GroupJackknife) -> dict[str, NDArray]:
    """Return the averaged fields of `ClassMetrics` on each resample of `jackknife`, each as (replicates, classes).

    The values equal scikit-learn's, which would take one call per class and resample.
    """

    def count_videos(matrix: LabelMatrix) -> NDArray:
        rows, class_indices = np.nonzero(matrix)
        return jackknife.count_samples(rows, class_indices, len(predictions.classes))

    labels = predictions.labels
    video_counts = count_videos(labels)
    true_positive_counts = count_videos(labels & predictions.predicted_labels)
    f1 = divide_or_nan(2 * true_positive_counts, video_counts + count_videos(predictions.predicted_labels))
    roc_auc = np.full(video_counts.shape, np.nan)
    average_precision = np.full(video_counts.shape, np.nan)
    for index in np.flatnonzero(predictions.video_counts):
        roc_auc[:, index], average_precision[:, index] = _resample_ranking_metrics(
            predictions.probabilities[:, index], labels[:, index], jackknife
        )
    return {
        "top1": divide_or_nan(count_videos(labels & predictions.is_correct[:, None]), video_counts),
        "f1": np.where(video_counts > 0, f1, np.nan),
        "roc_auc": roc_auc,
        "average_precision": average_precision,
    }


def count_confusions(predictions: LabeledPredictions) -> list[dict[str, Any]]:
    """Return the nonzero cells of the confusion matrix, as records of "true_label", "predicted_label" and "videos"."""
    rows, class_indices = np.nonzero(predictions.labels)
    pairs, counts = np.unique([class_indices, predictions.top_classes[rows]], axis=1, return_counts=True)
    classes = predictions.classes
    return [
        {"true_label": classes[true_index], "predicted_label": classes[predicted_index], "videos": count}
        for true_index, predicted_index, count in zip(*pairs.tolist(), counts.tolist(), strict=True)
    ]


def compute_precision_recall_curves(predictions: LabeledPredictions) -> list[dict[str, Any]]:
    """Return the curves of the `MAX_CURVE_CLASSES` classes with the lowest average precision, in that order."""
    from sklearn.metrics import precision_recall_curve

    average_precision = predictions.class_metrics.average_precision
    curve_count = min(MAX_CURVE_CLASSES, np.count_nonzero(predictions.video_counts))
    curves = []
    for index in np.argsort(average_precision, kind="stable")[:curve_count]:  # NaN sorts last
        precision, recall, _ = precision_recall_curve(
            predictions.labels[:, index], predictions.probabilities[:, index], drop_intermediate=True
        )
        points = np.linspace(0, len(recall) - 1, min(len(recall), MAX_CURVE_POINTS)).round().astype(int)
        curves.append(
            {
                "class": predictions.classes[index],
                "average_precision": float(average_precision[index]),
                "recall": recall[points].round(4).tolist(),
                "precision": precision[points].round(4).tolist(),
            }
        )
    return curves


def compute_calibration_bins(predictions: LabeledPredictions) -> list[dict[str, Any]]:
    """Return the "count", the mean "probability" and the "accuracy" of the predictions in each nonempty bin.

    A prediction is a video's top class, or with `multi_label` each pair of a video and a class.
    """
    if predictions.multi_label:
        probabilities = predictions.probabilities.ravel()
        is_correct = predictions.labels.ravel()
    else:
        probabilities = predictions.probabilities.max(axis=1)
        is_correct = predictions.is_correct
    bins = np.minimum(probabilities * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(np.uint8)
    sums = zip(np.bincount(bins), np.bincount(bins, probabilities), np.bincount(bins, is_correct), strict=True)
    return [
        {"count": int(count), "probability": float(probability_sum / count), "accuracy": float(correct_count / count)}
        for count, probability_sum, correct_count in sums
        if count
    ]


def _average_classes(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the mean over the last axis of the `values` that are not NaN, or NaN if there are none."""
    return divide_or_nan(np.nansum(values, axis=-1), np.count_nonzero(~np.isnan(values), axis=-1))


def _resample_ranking_metrics(
    probabilities: NDArray[np.float64], is_positive: NDArray[np.bool_], jackknife: GroupJackknife
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return one class's ROC AUC and average precision on each resample of `jackknife`."""
    # Only the probabilities of positives matter as thresholds. In descending order, bin 2i + 1 holds the videos at
    # threshold i, and bin 2i those between it and the previous one.
    keys = -probabilities
    thresholds = np.unique(keys[is_positive])
    bins = np.searchsorted(thresholds, keys, "left") + np.searchsorted(thresholds, keys, "right")
    positives, negatives = (
        jackknife.count_samples(np.flatnonzero(mask), bins[mask], 2 * len(thresholds) + 1)
        for mask in (is_positive, ~is_positive)
    )
    true_positives = positives.cumsum(axis=1)
    false_positives = negatives.cumsum(axis=1)
    ordered_pair_counts = (negatives * (true_positives - positives / 2)).sum(axis=1)  # a tie counts half
    precision_sums = (positives * true_positives / np.maximum(true_positives + false_positives, 1)).sum(axis=1)
    return (
        divide_or_nan(ordered_pair_counts, true_positives[:, -1] * false_positives[:, -1]),
        divide_or_nan(precision_sums, true_positives[:, -1]),
    )


def _find_only_predicted_class(predictions: LabeledPredictions) -> str | None:
    """Return the class that is the only one predicted for several videos, unless it is also their only label."""
    predicted_indices = np.flatnonzero(predictions.predicted_labels.any(axis=0))
    if len(predictions.labels) == 1 or len(predicted_indices) != 1:
        return None
    (index,) = predicted_indices
    return None if predictions.video_counts[index] == predictions.video_counts.sum() else predictions.classes[index]
