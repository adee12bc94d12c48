"""Runs `kinoray evaluate` for a model of either task, and saves the evaluation."""

import tempfile
from collections.abc import Sequence
from functools import partial
from itertools import chain

import numpy as np

from kinoray.config.options import reject_options
from kinoray.data.dataset import Dataset
from kinoray.data.gaze import get_fixated_frames
from kinoray.device import WorkerContext
from kinoray.errors import require
from kinoray.inference.evaluation.classification import TEST_PROTOCOL_OPTIONS, evaluate_classifiers
from kinoray.inference.evaluation.config import EvaluateConfig
from kinoray.inference.evaluation.results import Evaluation, SaliencyResult
from kinoray.inference.evaluation.selection import add_holdout_keys, describe_fold, select_fold
from kinoray.models.base import SaliencyModel, VideoModel, require_classifier, require_saliency_model
from kinoray.models.compatibility import check_dataset_compatible
from kinoray.storage import StoragePath
from kinoray.tasks.holdout import select_holdout
from kinoray.tasks.saliency import check_gaze, postprocess_map, predict_raw_maps
from kinoray.tasks.saliency_scoring import FrameScores, SaliencyScorer, StoredGaze, summarize_scores
from kinoray.tracking.evaluations import log_evaluation
from kinoray.training.distributed import run_distributed
from kinoray.training.events import EventCallback, Progress

CLASSIFIER_OPTIONS = [*TEST_PROTOCOL_OPTIONS, "scores", "coeff"]
SALIENCY_OPTIONS = ["stride"]


def evaluate_models(config: EvaluateConfig, models: Sequence[VideoModel], dataset: Dataset) -> Evaluation:
    """Evaluate `models`, the opened `config.models`, on `dataset`: one saliency model, or any number of classifiers.

    Raises:
        UserError: If the models, the dataset and the options are incompatible.
    """
    if models[0].task.name == "saliency":
        require(len(models) == 1, "Saliency models cannot be ensembled. Evaluate them one at a time.")
        reject_options(config, CLASSIFIER_OPTIONS, "classifiers")
        return _evaluate_saliency_model(config, require_saliency_model(models[0], config.models[0]), dataset)

    reject_options(config, SALIENCY_OPTIONS, "saliency models")
    classifiers = [require_classifier(model, name) for model, name in zip(models, config.models, strict=True)]
    return evaluate_classifiers(config, classifiers, dataset)


def save_evaluation(config: EvaluateConfig, evaluation: Evaluation, dataset: Dataset) -> None:
    """Write the files of `evaluation` into any `config.out`, and log it to the MLflow run of each model."""
    if config.out:
        evaluation.result.write_files(StoragePath.parse(config.out))

    protocol = list(evaluation.protocol)
    if config.precision != "auto":
        protocol.append(config.precision)
    results = evaluation.result.to_json()
    # MLflow uploads a whole local directory, whereas --out may be remote or contain other files.
    with tempfile.TemporaryDirectory() as temporary_directory:
        artifact_directory = StoragePath.parse(temporary_directory)
        evaluation.result.write_files(artifact_directory)
        for model_location in config.models:
            log_evaluation(model_location, config.split, protocol, dataset.manifest.digest, results, artifact_directory)


def _evaluate_saliency_model(config: EvaluateConfig, model: SaliencyModel, dataset: Dataset) -> Evaluation:
    """Score every frame with fixations in `config.split`, using the same maps that `predict` would write."""
    fold = select_fold(config.fold, [model], dataset)
    check_gaze(dataset, config.split, fold)
    check_dataset_compatible(model, config.models[0], dataset)
    video_indices = dataset.get_gaze_indices(config.split, fold)
    holdout = select_holdout(dataset, config.split, fold, video_indices, [model.metadata.training_videos])
    gaze_sources = [StoredGaze(dataset[video_index]) for video_index in holdout.video_indices]
    scores = run_distributed(
        partial(_score_saliency_videos, model, gaze_sources, config.stride),
        dataset=dataset,
        total=sum(len(gaze) for gaze in gaze_sources),
        unit="frames",
        num_workers=config.num_workers,
        precision=config.precision,
    )
    video_ids = [gaze.video.id for gaze in gaze_sources]
    summary = summarize_scores(video_ids, gaze_sources, scores, holdout.group_ids, holdout.is_unshared)
    result = SaliencyResult(add_holdout_keys(summary, holdout, config, [model], dataset, fold))
    return Evaluation(result, protocol=[f"stride-{config.stride}", *describe_fold(fold, [model], dataset)])


def _score_saliency_videos(
    model: SaliencyModel, gaze_sources: Sequence[StoredGaze], stride: int, worker: WorkerContext, report: EventCallback
) -> list[FrameScores]:
    """Return the scores of every video, in order. Every worker runs this, on its own partition."""
    model = model.optimize_for_inference().to(worker.device)
    scorer = SaliencyScorer(gaze_sources)
    partition_scores = []
    processed_frame_count = 0
    for video_index in worker.get_partition(range(len(gaze_sources))):
        gaze = gaze_sources[video_index]
        fixated_frames = set(get_fixated_frames(gaze.video).tolist())
        raw_maps = predict_raw_maps(
            predictor=model.create_window_predictor(),
            spec=model.get_input_spec(),
            jpegs=gaze.video.iterate_frames(),
            stored_size=gaze.video.size,
            video_id=gaze.video.id,
            worker=worker,
            stride=stride,
        )
        frame_scores = []
        for frame_index, raw_map in enumerate(raw_maps):
            if frame_index in fixated_frames:
                saliency_map = postprocess_map(raw_map, gaze.read_fixations(frame_index).size)
                frame_scores.append(scorer.score_frame(video_index, frame_index, saliency_map))
            processed_frame_count += 1
            report(Progress(processed_frame_count * worker.world_size))  # assumes that all workers are equally fast
        partition_scores.append(np.concatenate(frame_scores))
    return list(chain.from_iterable(worker.all_gather(partition_scores)))
