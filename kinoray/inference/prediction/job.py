"""Runs `kinoray predict`: `PredictJob` distributes the videos, and `VideoProcessor` predicts each one."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray

from kinoray.cluster import resources
from kinoray.cluster.executor import RayExecutor, should_use_ray
from kinoray.config.options import reject_options
from kinoray.console import track_progress
from kinoray.device import WorkerContext
from kinoray.errors import UserError
from kinoray.inference.prediction.classification import classify_video, load_test_video
from kinoray.inference.prediction.config import MIN_VIDEOS_FOR_RAY, PredictConfig
from kinoray.inference.prediction.in_memory_video import InMemoryVideo
from kinoray.inference.prediction.inputs import PredictionInput, list_datasets
from kinoray.inference.prediction.output_directory import OutputPaths, open_output_directory
from kinoray.inference.prediction.results import (
    ClassificationOutput,
    ClipEmbedding,
    ResultWriter,
    TableKind,
    TimelineOutput,
    VideoResult,
    open_embeddings_table,
    open_results_table,
)
from kinoray.inference.prediction.saliency import predict_saliency_maps, write_saliency_maps
from kinoray.inference.prediction.timeline import WindowPrediction, merge_windows, predict_windows
from kinoray.inference.prediction.video_io import open_frame_stream
from kinoray.models.base import Classifier, SaliencyModel, VideoModel
from kinoray.models.compatibility import check_dataset_compatible
from kinoray.storage import StoragePath
from kinoray.video.files import DecodeError, VideoSource

type ProgressCallback = Callable[[float], None]  # takes the completed fraction of one video

EMBEDDINGS_FILENAME = "embeddings.parquet"
TASKS_PER_WORKER = 8
MAX_VIDEOS_PER_TASK = 64


def _ignore_progress(_fraction: float) -> None:
    pass


@dataclass
class VideoProcessor:
    """Predicts input videos by index. It can be pickled until its first prediction, which initializes the device.

    Attributes:
        config: The command's options.
        model: The model, on the CPU.
        inputs: All input videos of the command.
        output_paths: One for each input, or empty if no per-video files are written.
        cpu_count: The number of threads for torch. By default it uses all cores.
    """

    config: PredictConfig
    model: VideoModel
    inputs: Sequence[PredictionInput]
    output_paths: Sequence[OutputPaths]
    cpu_count: int | None = None

    def process_batch(self, indices: range) -> list[VideoResult]:
        """Return the results for the inputs at `indices`."""
        return [self.process_video(index) for index in indices]

    def process_video(self, index: int, report_progress: ProgressCallback = _ignore_progress) -> VideoResult:
        """Predict the input at `index` and write its files. If it cannot be decoded, the result has an `error`."""
        try:
            if self.model.task.name == "saliency":
                return self._predict_saliency(index, report_progress)
            if self.config.window:
                return self._predict_timeline(index, self.config.window, report_progress)
            return self._predict_classes(index)
        except DecodeError as error:
            return VideoResult(self.inputs[index].name, error=str(error))
        except torch.OutOfMemoryError:
            raise UserError("The GPU ran out of memory. Reduce --num-workers.") from None

    @cached_property
    def _worker(self) -> WorkerContext:
        return WorkerContext.initialize(self.config.precision, cpu_count=self.cpu_count)

    @cached_property
    def _device_model(self) -> VideoModel:
        device = self._worker.device
        return self.model.optimize_for_inference().requires_grad_(False).to(device)

    def _predict_classes(self, index: int) -> VideoResult:
        model = cast(Classifier, self._device_model)
        item = self.inputs[index]
        video = load_test_video(model, item.name, item.get_video())
        prediction = classify_video(model, video, self._worker)
        class_index = int(prediction.probabilities.argmax())
        label = model.metadata.classes[class_index]

        explanation_path = None
        if self.config.explain:
            from kinoray.inference.prediction.grad_cam import plot_grad_cam  # matplotlib is slow to import

            description = f"{label} ({prediction.probabilities[class_index]:.0%})"
            explanation_path = self.output_paths[index].explanation
            explanation_path.write_bytes(plot_grad_cam(model, video, class_index, description, self._worker))

        return VideoResult(
            video=item.name,
            output=ClassificationOutput(label, prediction.get_scores(model.metadata.classes), explanation_path),
            embeddings=[ClipEmbedding(vector) for vector in prediction.embeddings] if self.config.embeddings else [],
            warning=video.warning if isinstance(video, InMemoryVideo) else None,
        )

    def _predict_timeline(self, index: int, window_seconds: float, report_progress: ProgressCallback) -> VideoResult:
        from kinoray.inference.prediction import timeline_rendering  # matplotlib is slow to import

        model = cast(Classifier, self._device_model)
        item = self.inputs[index]
        paths = self.output_paths[index]
        embeddings: list[ClipEmbedding] = []
        duration_seconds = 0.0

        # The windows are consumed as they are predicted, so that memory does not grow with the video's length.
        def track_windows() -> Iterator[WindowPrediction]:
            nonlocal duration_seconds
            for window in predict_windows(model, frame_stream, window_seconds, self._worker):
                duration_seconds = window.end_seconds
                if self.config.embeddings:
                    vector = window.prediction.embeddings.mean(0)
                    embeddings.append(ClipEmbedding(vector, window.start_seconds, window.end_seconds))
                report_progress(frame_stream.fraction_read)
                yield window

        with open_frame_stream(item.get_video(), model.metadata.frame_config) as frame_stream:
            spans = merge_windows(track_windows(), model.metadata.classes, multi_label=model.metadata.multi_label)

        paths.timeline_plot.write_bytes(timeline_rendering.plot_timeline(spans, duration_seconds, item.name))
        captions_path = None
        if self.config.captions:
            captions_path = paths.captions
            timeline_rendering.write_captioned_video(spans, item.get_video(), captions_path)
        output = TimelineOutput(spans, paths.timeline_plot, captions_path)
        return VideoResult(item.name, output, embeddings, warning=frame_stream.info.warning)

    def _predict_saliency(self, index: int, report_progress: ProgressCallback) -> VideoResult:
        model = cast(SaliencyModel, self._device_model)
        item = self.inputs[index]
        video = item.get_video()

        def track_maps() -> Iterator[NDArray[np.uint8]]:
            saliency_maps = predict_saliency_maps(model, frame_stream, self._worker, self.config.stride)
            for map_count, saliency_map in enumerate(saliency_maps, start=1):
                yield saliency_map
                report_progress(map_count / max(map_count, frame_stream.info.source_frame_count))

        with open_frame_stream(video, model.metadata.frame_config) as frame_stream:
            paths = self.output_paths[index]
            output = write_saliency_maps(track_maps(), video, paths, write_overlay=self.config.overlay)
        return VideoResult(item.name, output, warning=frame_stream.info.warning)


class PredictJob:
    """Predicts `inputs` with `model`. The constructor raises `UserError` if `config` or a dataset does not suit it.

    Attributes:
        table_path: The table of results, or None if none is written.
        embeddings_path: The table of embeddings, or None if none is written.
    """

    def __init__(self, config: PredictConfig, model: VideoModel, inputs: Sequence[PredictionInput]) -> None:
        _check_job(config, model, inputs)
        self._config = config
        self._model = model
        self._inputs = inputs
        self._table_kind = _get_table_kind(config, model)
        self._directory = config.get_output_directory()
        self._has_per_video_files = self._table_kind != "scores" or config.explain

        self.table_path = config.get_table_path()
        is_directory_requested = bool(config.out) and self.table_path is None
        self._uses_directory = is_directory_requested or self._has_per_video_files or config.embeddings
        if self.table_path is None and self._uses_directory and self._table_kind != "maps":
            self.table_path = self._directory / f"{self._table_kind}.csv"
        self.embeddings_path = self._directory / EMBEDDINGS_FILENAME if config.embeddings else None

    def run(self) -> Generator[VideoResult]:
        """Yield the result of each input, in order. The tables are published when the generator is exhausted."""
        with ExitStack() as stack:
            output_paths: list[OutputPaths] = []
            if self._uses_directory:
                uris = [item.uri for item in self._inputs]
                output_paths = stack.enter_context(
                    open_output_directory(self._directory, uris, has_per_video_files=self._has_per_video_files)
                )
            writers: list[ResultWriter] = []
            if self.table_path:
                classes = self._model.metadata.classes
                writers.append(stack.enter_context(open_results_table(self.table_path, self._table_kind, classes)))
            if self.embeddings_path:
                writers.append(stack.enter_context(open_embeddings_table(self.embeddings_path)))

            processor = VideoProcessor(self._config, self._model, self._inputs, output_paths)
            report_progress = stack.enter_context(track_progress("Predicting", len(self._inputs), "videos"))
            is_large_job = len(self._inputs) >= MIN_VIDEOS_FOR_RAY
            if should_use_ray(is_large_job=is_large_job, num_workers=self._config.num_workers):
                results = _process_with_ray(processor, self._directory if output_paths else None)
            else:
                results = _process_locally(processor, report_progress)

            with closing(results):
                for completed_count, result in enumerate(results, start=1):
                    for write_result in writers:
                        write_result(result)
                    report_progress(completed_count)
                    yield result


def _check_job(config: PredictConfig, model: VideoModel, inputs: Sequence[PredictionInput]) -> None:
    if model.task.name == "saliency":
        reject_options(config, ["window", "embeddings", "explain"], "classifiers")
    else:
        reject_options(config, ["stride", "overlay"], "saliency models")
    for dataset in list_datasets(inputs):
        check_dataset_compatible(model, config.model, dataset)
        if config.window:
            dataset.check_all_frames("every frame")


def _get_table_kind(config: PredictConfig, model: VideoModel) -> TableKind:
    if model.task.name == "saliency":
        return "maps"
    return "timeline" if config.window else "scores"


def _process_locally(processor: VideoProcessor, report_progress: Callable[[float], None]) -> Generator[VideoResult]:
    def report_video_progress(completed_count: int, fraction: float) -> None:
        report_progress(completed_count + fraction)

    for index in range(len(processor.inputs)):
        yield processor.process_video(index, partial(report_video_progress, index))


def _process_with_ray(processor: VideoProcessor, output_directory: StoragePath | None) -> Generator[VideoResult]:
    """Yield the results in input order. By default there is one worker per CPU, or several per GPU.

    `output_directory` is the directory that the workers write to, if they write files.
    """
    video_count = len(processor.inputs)
    with RayExecutor(_get_input_probes(processor.inputs), output_directory) as executor:
        executor.start()
        gpu_slot_count = resources.count_gpu_worker_slots()
        default_worker_count = gpu_slot_count or sum(node.cpus for node in resources.get_max_nodes()) or 1
        worker_count = min(video_count, processor.config.num_workers or default_worker_count)
        if gpu_slot_count:
            num_cpus = 1.0
            num_gpus = 1 / resources.WORKERS_PER_GPU
        else:
            num_cpus = resources.allocate_workers(worker_count).cpus_per_worker
            num_gpus = 0

        batch_size = max(1, min(MAX_VIDEOS_PER_TASK, video_count // (worker_count * TASKS_PER_WORKER)))
        batches = [range(start, min(start + batch_size, video_count)) for start in range(0, video_count, batch_size)]
        worker_processor = replace(processor, cpu_count=max(1, int(num_cpus)))
        batch_results = executor.map_items(
            worker_processor.process_batch, batches, actor_count=worker_count, num_cpus=num_cpus, num_gpus=num_gpus
        )
        with closing(batch_results):
            for results in batch_results:
                yield from results


def _get_input_probes(inputs: Sequence[PredictionInput]) -> dict[StoragePath, StoragePath]:
    """Return the files that show whether a node can read the inputs: one for each dataset, and one video."""
    probes = {dataset.directory: dataset.get_version_path() for dataset in list_datasets(inputs)}
    for item in inputs:
        if isinstance(item.origin, VideoSource) and item.origin.path.exists():
            probes[item.origin.path] = item.origin.path
            break
    return probes
