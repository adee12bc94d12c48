"""The metrics' names and how they are printed. This module does not import torch, so commands start quickly."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kinoray.errors import pluralize


@dataclass(frozen=True)
class MetricFormat:
    """The display name of a metric, the format specification and the range of its values, and its direction."""

    title: str
    format_spec: str
    bounds: tuple[float, float] = (0, 1)
    sign: int = 1  # -1 if a lower value is better

    def format_value(self, value: float) -> str:
        """Return `value` as text, for example "87.5%"."""
        return format(value, self.format_spec)

    def format_interval(self, interval: Sequence[float] | None) -> str:
        """Return `interval` as text, for example "80.1% to 92.0%", or "" if it is None."""
        return " to ".join(map(self.format_value, interval or ()))


CLASSIFICATION_METRICS = {
    "top1": MetricFormat("top-1", ".1%"),
    "top5": MetricFormat("top-5", ".1%"),
    "mean_class": MetricFormat("mean class accuracy", ".1%"),
    "macro_f1": MetricFormat("macro F1", ".1%"),
    "roc_auc": MetricFormat("ROC AUC", ".3f"),
    "map": MetricFormat("mAP", ".1%"),
}
SALIENCY_METRICS = {
    "nss": MetricFormat("NSS", ".3f", bounds=(-math.inf, math.inf)),
    "cc": MetricFormat("CC", ".3f", bounds=(-1, 1)),
    "sim": MetricFormat("SIM", ".3f"),
    "auc_judd": MetricFormat("AUC-J", ".3f"),
    "auc_shuffled": MetricFormat("s-AUC", ".3f"),
    "kld": MetricFormat("KLD", ".3f", bounds=(0, math.inf), sign=-1),
}
METRICS = (
    CLASSIFICATION_METRICS | SALIENCY_METRICS | {"loss": MetricFormat("loss", ".3f", bounds=(0, math.inf), sign=-1)}
)

# Printed after each epoch if the task reports them, together with the metric that selects the best model.
EPOCH_METRICS = ("train/loss", "train/top1", "val/loss", "val/top1", "val/cc", "val/nss")

UNSHARED_NOTE = (
    "Unshared videos have no detected group, scene or time span in common with the train split. "
    "They may still show the same people, or the same place from another viewpoint."
)

# In order of priority. kinoray 0.2.0 stored no "headline_metric", and reported "map" only for multi-label data.
_FALLBACK_HEADLINE_METRICS = ("map", "top1", "cc", "loss")


def find_headline_metric(metric_names: Container[str], summary: Mapping[str, Any]) -> str | None:
    """Return the one of `metric_names` that summarizes a validation with this `summary`, or None if there is none."""
    candidates = (summary.get("headline_metric"), *_FALLBACK_HEADLINE_METRICS)
    return next((name for name in candidates if name and name in metric_names), None)


def split_intervals(scores: Mapping[str, Any]) -> dict[str, Any]:
    """Return `scores` with each `<metric>_ci` replaced by `<metric>_ci_low` and `<metric>_ci_high`."""
    values = {}
    for name, value in scores.items():
        if name.endswith("_ci"):
            values[f"{name}_low"], values[f"{name}_high"] = value or (None, None)
        else:
            values[name] = value
    return values


def format_score(metric_name: str, scores: Mapping[str, Any]) -> str:
    """Return the value of `metric_name` in `scores` with any interval, as in "87.5% (95% interval 80.1% to 92.0%)"."""
    metric = METRICS[metric_name]
    text = metric.format_value(scores[metric_name])
    if interval := scores.get(f"{metric_name}_ci"):
        text += f" (95% interval {metric.format_interval(interval)})"
    return text


def format_sample_size(scores: Mapping[str, Any]) -> str:
    """Return the "videos" of `scores`, and its "groups" if there are fewer, as in "40 videos in 12 groups"."""
    text = pluralize(scores["videos"], "video")
    if scores["groups"] < scores["videos"]:
        text += f" in {pluralize(scores['groups'], 'group')}"
    return text


def format_baseline(baseline: float) -> str:
    """Return the text that stands beside top-1, given the `baseline` accuracy of predicting the largest class."""
    return f"majority-class baseline {METRICS['top1'].format_value(baseline)}"
