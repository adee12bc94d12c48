"""Evaluates a classifier, or an ensemble of classifiers, on one split of a dataset."""

from collections.abc import Sequence
from dataclasses import asdict, fields
from functools import partial

import numpy as np

from kinoray.data.dataset import Dataset
from kinoray.data.input_spec import TestProtocol
from kinoray.data.sampling import Indices
from kinoray.device import WorkerContext
from kinoray.errors import format_option_name, format_truncated_list, require
from kinoray.hashing import compute_digest
from kinoray.inference.evaluation.config import EvaluateConfig
from kinoray.inference.evaluation.external_scores import read_external_logits
from kinoray.inference.evaluation.results import ClassificationResult, Evaluation
from kinoray.inference.evaluation.selection import add_holdout_keys, describe_fold, select_fold
from kinoray.models.base import Classifier
from kinoray.models.compatibility import check_dataset_compatible
from kinoray.tasks.classification import align_labels, compute_plot_data, get_labeled_videos, score_dataset
from kinoray.tasks.classification_metrics import LabeledPredictions, Logits, summarize_predictions
from kinoray.tasks.holdout import select_holdout
from kinoray.training.distributed import run_distributed
from kinoray.training.events import EventCallback, Progress
from kinoray.visualization.plots import plot_classification_results

TEST_PROTOCOL_OPTIONS = [field.name for field in fields(TestProtocol)]


def evaluate_classifiers(config: EvaluateConfig, models: Sequence[Classifier], dataset: Dataset) -> Evaluation:
    """Evaluate the weighted mean of the logits of `models` and of any `config.scores` on `dataset`.

    `models` are the opened `config.models`. Their test protocols are set to those of `config`.
    """
    weights = config.get_ensemble_weights()
    _set_test_protocols(config, models)
    for name, model in zip(config.models, models, strict=True):
        check_dataset_compatible(model, name, dataset)
    fold = select_fold(config.fold, models, dataset)
    video_indices, dataset_labels = get_labeled_videos(dataset, config.split, fold)
    require(
        len(video_indices),
        f"{dataset.directory} has no labeled videos in the {config.split} split. Choose a different --split.",
    )
    metadata = models[0].metadata
    for name, model in zip(config.models, models, strict=True):
        require(
            model.metadata.classes == metadata.classes,
            f"The models of an ensemble must have the same classes, but {name} differs from {config.models[0]}.",
        )
    training_videos = [model.metadata.training_videos for model in models]
    holdout = select_holdout(dataset, config.split, fold, video_indices, training_videos)
    video_indices = holdout.video_indices
    labels = align_labels(dataset_labels[holdout.is_kept], dataset.manifest.classes, metadata.classes)

    video_ids = dataset.index["id"].take(video_indices).to_pylist()
    external_logits = [read_external_logits(path, video_ids, metadata.classes) for path in config.scores]
    model_logits = run_distributed(
        partial(_compute_logits, models, dataset, video_indices),
        dataset=dataset,
        total=len(models) * len(video_indices),
        unit="videos",
        num_workers=config.num_workers,
        precision=config.precision,
    )
    logits = np.average(model_logits + external_logits, axis=0, weights=weights).astype(np.float32)
    invalid_ids = [video_ids[row] for row in np.flatnonzero(~np.isfinite(logits).all(axis=1))]
    require(
        not invalid_ids,
        f"The logits of {format_truncated_list(invalid_ids)} are not finite. "
        "Evaluate with --precision fp32, or use a model whose training has not diverged.",
    )

    predictions = LabeledPredictions(logits, labels, metadata.classes, metadata.multi_label)
    summary = add_holdout_keys(summarize_predictions(predictions, holdout), holdout, config, models, dataset, fold)
    plot_data = compute_plot_data(predictions, dataset, video_indices)
    result = ClassificationResult(
        summary=summary,
        predictions=predictions,
        video_ids=video_ids,
        confusion_counts=plot_data["confusion_counts"],
        plots=plot_classification_results(plot_data, dataset, f"{config.split}: top-1 {summary['top1']:.1%}"),
    )
    protocol = _describe_test_protocols(config, models) + describe_fold(fold, models, dataset)
    if len(weights) > 1:
        protocol.append(f"ensemble-{compute_digest(config.models, config.scores, weights)[:8]}")
    return Evaluation(result, protocol)


def _set_test_protocols(config: EvaluateConfig, models: Sequence[Classifier]) -> None:
    """Apply the test options to `models`. An option that none of them would follow is an error."""
    protocol = TestProtocol(**{name: getattr(config, name) for name in TEST_PROTOCOL_OPTIONS})
    family_names = " or ".join(dict.fromkeys(model.family.name for model in models))
    for option_name, default in asdict(TestProtocol()).items():
        is_supported = any(option_name in model.get_input_spec().test_options for model in models)
        require(
            is_supported or getattr(protocol, option_name) == default,
            f"{format_option_name(option_name)} does not apply to {family_names} models. Remove it.",
        )

    includes_flips = protocol.test_flips or protocol.test_crops == 10
    for name, model in zip(config.models, models, strict=True):
        require(
            not (model.metadata.flip_pairs and includes_flips),
            f"{name} was trained with --flip-pairs, so a horizontal flip changes the label, and flipped views cannot "
            "be averaged with the others. Use --test-crops 5 instead of 10, and remove --test-flips.",
        )
        model.set_test_protocol(protocol)


def _describe_test_protocols(config: EvaluateConfig, models: Sequence[Classifier]) -> list[str]:
    words = []
    for model in models:
        spec = model.get_input_spec()
        words.extend(spec.describe_test_protocol())
        if config.full_res and "full_res" in spec.test_options:
            words.append("full-res")
    return list(dict.fromkeys(words))


def _compute_logits(
    models: Sequence[Classifier], dataset: Dataset, video_indices: Indices, worker: WorkerContext, report: EventCallback
) -> list[Logits]:
    """Return each model's logits for all of `video_indices`. Every worker runs this, on its own partition."""
    model_logits: list[Logits] = []

    def report_progress(video_count: int) -> None:
        report(Progress(len(model_logits) * len(video_indices) + video_count))

    for model in models:
        device_model = model.optimize_for_inference().to(worker.device)
        model_logits.append(score_dataset(device_model, dataset, video_indices, worker, report_progress))
    return model_logits
