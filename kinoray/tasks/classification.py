"""Video classification, with one label or several labels for each video."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from kinoray.config.train import ClassifierTrainConfig
from kinoray.console import print_info
from kinoray.data.dataset import Dataset
from kinoray.data.input_spec import ClassifierInputSpec, InputArrays
from kinoray.data.sampling import Indices, SampleSpec
from kinoray.data.transforms import VideoReader
from kinoray.device import WorkerContext
from kinoray.errors import format_suggestion, format_truncated_list, require
from kinoray.tasks.base import Task, ValidationResult
from kinoray.tasks.classification_metrics import (
    LabeledPredictions,
    LabelMatrix,
    Logits,
    compute_balanced_weights,
    compute_calibration_bins,
    compute_precision_recall_curves,
    count_confusions,
    summarize_predictions,
)
from kinoray.tasks.holdout import TrainingVideos
from kinoray.tasks.intervals import compute_mean_interval
from kinoray.tasks.metric_formats import CLASSIFICATION_METRICS, METRICS

MAX_REPORTED_MISCLASSIFICATIONS = 12


class LogitsPredictor(Protocol):
    """What this task needs of a model."""

    def predict_logits(self, videos: Iterable[VideoReader], worker: WorkerContext) -> Iterator[Logits]:
        """Yield the logits (classes,) of each of `videos`."""


class ClassificationTask(Task):
    """Trains with cross entropy, or with binary cross entropy if any video has several labels (`multi_label`)."""

    name = "classification"
    output_name = "logits"
    input_spec: ClassifierInputSpec

    def __init__(
        self,
        dataset: Dataset,
        input_spec: ClassifierInputSpec,
        config: ClassifierTrainConfig,
        training_videos: TrainingVideos | None = None,
    ) -> None:
        super().__init__(dataset, input_spec, config, training_videos)
        self.classes = dataset.manifest.classes
        train_indices, train_labels = get_labeled_videos(dataset, "train", config.fold)
        val_indices, val_labels = get_labeled_videos(dataset, "val", config.fold)
        _check_labels(dataset, len(train_indices))
        input_spec.check_dataset(dataset)
        self.multi_label = _has_multiple_labels(train_labels) or _has_multiple_labels(val_labels)

        self.set_videos(train_indices, val_indices, config.fold)
        self._val_labels = val_labels[self.val_holdout.is_kept]
        default_metric = "map" if self.multi_label else "top1"
        self.best_metric = default_metric if config.best_metric == "auto" else config.best_metric
        if self.best_metric == "roc_auc" and len(self.val_indices):
            require(
                (self._val_labels != self._val_labels[0]).any(),
                f"--best-metric roc_auc is undefined, because all validation videos of {dataset.directory} have the "
                "same label. Choose another metric.",
            )
        if config.balanced:
            self.sampling_weights = compute_balanced_weights(train_labels)
        self._label_smoothing = config.label_smoothing
        self._flip = config.flip or bool(config.flip_pairs)
        self._flipped_classes = _get_flipped_classes(self.classes, config.flip_pairs)

    def load_sample(self, sample: SampleSpec, out: InputArrays) -> NDArray[np.float32]:
        """Write a random view of the video of `sample` into `out`, and return its multi-hot target (classes,)."""
        video = self.dataset[sample.video_index]
        view = self.input_spec.sample_train_view(
            video,
            np.random.default_rng(sample.seed),
            flip=self._flip,
            has_all_frames=self.dataset.manifest.has_all_frames,
        )
        self.input_spec.render_views(video, [view], {name: array[None] for name, array in out.items()})
        labels = video.entry.labels
        target = np.zeros(len(self.classes), np.float32)
        target[self._flipped_classes[labels] if view.box.flip else labels] = 1
        return target

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return "loss" and "top1" for each sample.

        `outputs` is (batch, classes) or (batch, heads, classes). The losses of the heads are summed, and the
        prediction is that of their mean logits.
        """
        logits = outputs if outputs.ndim == 3 else outputs[:, None]
        head_losses = [self.compute_head_loss(head, targets, self._label_smoothing) for head in logits.unbind(1)]
        predicted_classes = logits.mean(1).argmax(1, keepdim=True)
        return {"loss": torch.stack(head_losses).sum(0), "top1": targets.gather(1, predicted_classes)[:, 0]}

    def compute_head_loss(self, logits: Tensor, targets: Tensor, label_smoothing: float) -> Tensor:
        """Return the loss (batch,) of `logits` against `targets`, both (batch, classes). Subclasses may replace it."""
        if not self.multi_label:
            return F.cross_entropy(logits, targets, reduction="none", label_smoothing=label_smoothing)
        # With a sum over classes, the gradient has the magnitude of cross entropy's, so the same learning rates work.
        smoothed_targets = targets * (1 - label_smoothing) + label_smoothing / len(self.classes)
        return F.binary_cross_entropy_with_logits(logits, smoothed_targets, reduction="none").sum(1)

    def validate(
        self, model: LogitsPredictor, worker: WorkerContext, heartbeat: Callable[[], None]
    ) -> ValidationResult | None:
        """Score the validation videos. Results are ranked by `best_metric`, and then by loss."""
        if len(self.val_indices) == 0:
            return None
        labels = self._val_labels
        logits = score_dataset(model, self.dataset, self.val_indices, worker, lambda _: heartbeat())
        losses = self.compute_head_loss(torch.from_numpy(logits), torch.from_numpy(labels).float(), label_smoothing=0)
        loss = losses.mean().item()
        if not np.isfinite(loss):  # No other metric is defined, and the trainer stops the run.
            return ValidationResult(metrics={"loss": loss}, sort_key=[-loss])

        holdout = self.val_holdout
        predictions = LabeledPredictions(logits, labels, self.classes, self.multi_label)
        summary = summarize_predictions(predictions, holdout)
        summary["loss_ci"] = compute_mean_interval(losses.numpy(), holdout.group_ids, METRICS["loss"].bounds)
        summary["headline_metric"] = self.best_metric
        metrics = {"loss": loss} | {name: summary[name] for name in CLASSIFICATION_METRICS if summary[name] is not None}
        return ValidationResult(
            metrics=metrics,
            sort_key=[METRICS[self.best_metric].sign * metrics[self.best_metric], -loss],
            summary=summary,
            details=compute_plot_data(predictions, self.dataset, self.val_indices),
        )

    def plot_validation(self, results: Mapping[str, Any]) -> dict[str, bytes]:
        """Return the plots of `results`, such as the confusion matrix and the precision-recall curves."""
        from kinoray.visualization.plots import plot_classification_results  # imports matplotlib

        title = f"Validation after epoch {results['epoch']}: top-1 {results['top1']:.1%}"
        return plot_classification_results(results, self.dataset, title)


def get_labeled_videos(dataset: Dataset, split: str, fold: int) -> tuple[Indices, LabelMatrix]:
    """Return the dataset indices and the labels of the videos in `split` of `fold` that have at least one label."""
    video_indices = dataset.get_split_indices(split, fold)
    labels = np.zeros((len(video_indices), len(dataset.manifest.classes)), bool)
    for row, class_indices in zip(labels, dataset.index["labels"].take(video_indices).to_pylist(), strict=True):
        row[class_indices] = True
    is_labeled = labels.any(axis=1)
    return video_indices[is_labeled], labels[is_labeled]


def align_labels(labels: LabelMatrix, dataset_classes: list[str], model_classes: list[str]) -> LabelMatrix:
    """Reorder the columns of `labels` from `dataset_classes` to `model_classes`.

    Raises:
        UserError: If a video has a label that the model lacks, unless the model's class names are just indices.
    """
    is_used = labels.any(axis=0)
    used_classes = [name for name, used in zip(dataset_classes, is_used, strict=True) if used]
    model_indices = {name: index for index, name in enumerate(model_classes)}
    unknown_classes = [name for name in used_classes if name not in model_indices]
    if unknown_classes and model_classes == [str(index) for index in range(len(dataset_classes))]:
        print_info("The model's class names are indices, so they are matched to the dataset's classes in order.")
        return labels
    require(
        not unknown_classes,
        f"The model does not have these classes of the dataset: {format_truncated_list(unknown_classes)}. "
        f"Its classes are {format_truncated_list(model_classes)}.",
    )
    aligned = np.zeros((len(labels), len(model_classes)), bool)
    aligned[:, [model_indices[name] for name in used_classes]] = labels[:, is_used]
    return aligned


def score_dataset(
    model: LogitsPredictor,
    dataset: Dataset,
    video_indices: Indices,
    worker: WorkerContext,
    report_progress: Callable[[int], None],
) -> Logits:
    """Return the logits (videos, classes) of `model` for `video_indices` of `dataset`, in that order.

    Every worker calls this, scores its partition, and receives all logits. After each video, `report_progress` is
    called with an estimate of the number that all workers have scored.
    """
    videos = (dataset[index] for index in worker.get_partition(video_indices.tolist()))
    local_logits = []
    for logits in model.predict_logits(videos, worker):
        local_logits.append(logits)
        report_progress(min(len(video_indices), len(local_logits) * worker.world_size))
    return np.array([logits for partition in worker.all_gather(local_logits) for logits in partition])


def compute_plot_data(predictions: LabeledPredictions, dataset: Dataset, video_indices: Indices) -> dict[str, Any]:
    """Return what `plot_classification_results` draws, under the keys of validation.json.

    The rows of `predictions` are the `video_indices` of `dataset`.
    """
    confidences = predictions.probabilities.max(axis=1)
    misclassified_rows = np.flatnonzero(~predictions.is_correct)
    misclassified_rows = misclassified_rows[np.argsort(-confidences[misclassified_rows], kind="stable")]
    misclassifications = [
        {
            "video": dataset[int(video_indices[row])].id,
            "number": int(video_indices[row]),
            "label": predictions.format_labels(row, ", "),
            "predicted": predictions.classes[predictions.top_classes[row]],
            "score": float(confidences[row]),
        }
        for row in misclassified_rows[:MAX_REPORTED_MISCLASSIFICATIONS].tolist()
    ]
    return {
        "classes": predictions.classes,
        "confusion_counts": count_confusions(predictions),
        "precision_recall": compute_precision_recall_curves(predictions),
        "calibration": compute_calibration_bins(predictions),
        "mistakes": misclassifications,
    }


def _check_labels(dataset: Dataset, labeled_video_count: int) -> None:
    classes = dataset.manifest.classes
    require(
        classes or not dataset.count_gaze_frames().with_fixations,
        f"{dataset.directory} has gaze data but no classes. Train on it with `kinoray train saliency`.",
    )
    require(
        labeled_video_count > 0,
        f"{dataset.directory} has no labeled training videos. `kinoray inspect` shows its splits and classes.",
    )
    require(len(classes) > 1, f"{dataset.directory} has only one class, {classes[0]}. A classifier needs at least two.")


def _has_multiple_labels(labels: LabelMatrix) -> bool:
    return bool((labels.sum(axis=1) > 1).any())


def _get_flipped_classes(classes: list[str], flip_pairs: Sequence[str]) -> NDArray[np.int64]:
    """Return, for each class index, the class index after a horizontal flip."""
    require(
        len(flip_pairs) % 2 == 0 and len(set(flip_pairs)) == len(flip_pairs),
        f"--flip-pairs takes pairs of distinct classes, such as `left right`, not `{' '.join(flip_pairs)}`.",
    )
    for name in flip_pairs:
        require(name in classes, f"--flip-pairs: the dataset has no class {name!r}.{format_suggestion(name, classes)}")
    pairs = np.array([classes.index(name) for name in flip_pairs], np.int64).reshape(-1, 2)
    flipped_classes = np.arange(len(classes))
    flipped_classes[pairs] = pairs[:, ::-1]
    return flipped_classes
