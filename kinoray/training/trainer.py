"""The training loop. Every worker runs it, and rank 0 also writes the models and checkpoints."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from kinoray.config.train import TrainConfig
from kinoray.data.dataset import Dataset
from kinoray.data.loader import Batch, load_batches
from kinoray.data.sampling import BatchSampler, SampleSpec
from kinoray.device import WorkerContext
from kinoray.errors import UserError, format_truncated_list, require
from kinoray.models.base import Stage, VideoModel
from kinoray.models.location import CONFIG_FILE
from kinoray.models.serialization import read_training_videos, write_model, write_training_videos
from kinoray.storage import StoragePath
from kinoray.tasks.base import Task, ValidationResult
from kinoray.tasks.holdout import TrainingVideos, merge_training_videos
from kinoray.training.checkpoint import CheckpointStore, TrainState
from kinoray.training.events import EpochEnded, EventCallback, MetricsLogged, Progress, ignore_event
from kinoray.training.optimizer import compute_learning_rate, create_optimizer, set_learning_rate
from kinoray.training.sync_batch_norm import SyncBatchNormMode

BEST_MODEL_DIRECTORY = "best"
LAST_MODEL_DIRECTORY = "last"
BEST_VALIDATION_FILE = "validation.json"
BATCH_NORM_MOMENTUM = 0.1

_DIVERGENCE_HINT = (
    "The saved checkpoints are not affected. "
    "Start a new run with a lower --lr, more --warmup-epochs, or --precision fp32."
)


@dataclass(frozen=True)
class TrainJob:
    """What to train, and the run `directory` to write to. It is pickled and sent to every worker."""

    config: TrainConfig
    model: VideoModel
    task: Task
    directory: StoragePath

    def __post_init__(self) -> None:
        if self.config.lr_type == "plateau":
            require(
                len(self.task.val_indices),
                f"--lr-type plateau needs validation videos, but {self.task.dataset.directory} has none.",
            )

    @classmethod
    def from_stage(cls, stage: Stage, dataset: Dataset, source_videos: Iterable[TrainingVideos | None] = ()) -> Self:
        """Return the job that trains the model of `stage` on `dataset`, and set that model's `training_videos`.

        `source_videos` are the training videos of each model that the stage starts from, or None where unknown.
        """
        previous_videos = list(source_videos)
        # A resumed run continues from its checkpoint, even if a source model has been replaced since it started.
        if saved_videos := read_training_videos(stage.directory / LAST_MODEL_DIRECTORY):
            previous_videos.append(saved_videos)
        model = stage.model
        task = model.task(dataset, model.get_input_spec(), stage.config, merge_training_videos(previous_videos))
        model.metadata = replace(model.metadata, training_videos=task.training_videos)
        return cls(stage.config, model, task, stage.directory)

    def add_missing_fingerprints(self) -> None:
        """Write the training videos into the run's saved models that lack them, as those of kinoray 0.2.0 do."""
        for name in (BEST_MODEL_DIRECTORY, LAST_MODEL_DIRECTORY):
            model_directory = self.directory / name
            if (model_directory / CONFIG_FILE).is_file() and read_training_videos(model_directory) is None:
                write_training_videos(model_directory, self.model.metadata.training_videos)

    def create_batch_sampler(self) -> BatchSampler:
        """Return the sampler that gives the global batch of each step."""
        return BatchSampler(
            self.task.train_indices,
            self.config.batch_size,
            self.config.seed,
            weights=self.task.sampling_weights,
            steps_per_epoch=self.config.steps_per_epoch,
        )


@dataclass(frozen=True)
class _IntervalMetrics:
    """What all workers measured in one logging interval."""

    sample_metrics: dict[str, NDArray]  # by metric name: (steps, global batch size)
    clips_per_second: float
    data_wait_fraction: float  # of the interval that the slowest worker waited for batches


class _StepMeter:
    """Accumulates the metrics of `worker`. They stay on the device until `gather`, so no step synchronizes a GPU."""

    def __init__(self, worker: WorkerContext) -> None:
        self._worker = worker
        self.reset()

    def reset(self) -> None:
        """Start a new interval."""
        self._steps: list[dict[str, Tensor]] = []
        self._start_time = time.perf_counter()
        self._data_wait_seconds = 0.0

    def fetch_batch(self, batches: Iterator[Batch[SampleSpec]]) -> Batch[SampleSpec]:
        """Return the next of `batches`, and count the time that this takes as waiting for data."""
        start_time = time.perf_counter()
        batch = next(batches)
        self._data_wait_seconds += time.perf_counter() - start_time
        return batch

    def add_step(self, sample_metrics: dict[str, Tensor]) -> None:
        """Record the `sample_metrics` of one step, each with one value per sample. They include "loss"."""
        self._steps.append(sample_metrics)

    def gather(self) -> _IntervalMetrics:
        """Return the metrics of all workers since `reset`. Every worker must call this."""
        names = list(self._steps[0])
        local_metrics = {name: torch.stack([step[name] for step in self._steps]).cpu().numpy() for name in names}
        gathered = self._worker.all_gather((local_metrics, self._data_wait_seconds))
        partitions, data_wait_seconds = zip(*gathered, strict=True)
        sample_metrics = {name: np.concatenate([partition[name] for partition in partitions], axis=1) for name in names}
        elapsed_seconds = time.perf_counter() - self._start_time
        return _IntervalMetrics(
            sample_metrics=sample_metrics,
            clips_per_second=sample_metrics["loss"].size / elapsed_seconds,
            data_wait_fraction=max(data_wait_seconds) / elapsed_seconds,
        )


class Trainer:
    """Trains the model of `job` in place on `worker`, and passes progress events to `report`."""

    def __init__(self, job: TrainJob, worker: WorkerContext, report: EventCallback = ignore_event) -> None:
        self.job = job
        self.config = job.config
        self.task = job.task
        self.model = job.model.to(worker.device).train()
        self.worker = worker
        self.state = TrainState()
        self._report = report
        self._checkpoints = CheckpointStore(job.directory)
        self._grad_scaler = torch.amp.GradScaler(worker.device.type, enabled=worker.precision == "fp16")
        self._batch_norms = [
            module for module in self.model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)
        ]

    # These two are created on first use, because torch rejects a model without trainable parameters.

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        """The optimizer over the model's parameter groups."""
        return create_optimizer(self.model, self.config)

    @cached_property
    def _ddp_model(self) -> DistributedDataParallel:
        return DistributedDataParallel(self.model, gradient_as_bucket_view=True)

    def fit(self) -> TrainState:
        """Train from the latest checkpoint, if there is one, to the end of the run, and return the final state.

        With `epochs=0`, the model is only validated and saved.
        """
        if self.config.epochs == 0:
            self._end_epoch(epoch=0)
            if self.worker.rank == 0:
                self._checkpoints.save(self.state)
            return self.state

        self.state = self._checkpoints.restore(self.model, self.optimizer)
        if self.state.grad_scaler:
            self._grad_scaler.load_state_dict(self.state.grad_scaler)
        sampler = self.job.create_batch_sampler()
        steps_per_epoch = sampler.steps_per_epoch
        batches = self._load_batches(sampler)
        meter = _StepMeter(self.worker)
        checkpoint_time = time.monotonic()

        while not self.state.finished:
            step = self.state.step
            batch = meter.fetch_batch(batches)
            targets = torch.from_numpy(np.stack(batch.targets)).to(self.worker.device, non_blocking=True)
            learning_rate = compute_learning_rate(step, steps_per_epoch, self.config, self.state.plateau_count)
            self._seed_step(step)
            self._set_batch_norm_momentum(step)
            meter.add_step(self.train_step(batch.inputs, targets, learning_rate))
            self.state.step += 1
            self._report_progress()

            epoch, step_in_epoch = divmod(self.state.step, steps_per_epoch)
            is_epoch_end = step_in_epoch == 0
            if step_in_epoch % self.config.log_every == 0:
                interval = meter.gather()
                # A checkpoint is saved only after these checks, so a run that diverges never corrupts one.
                self._check_losses_finite(interval.sample_metrics["loss"], sampler)
                self._check_weights_finite()
                self._log_interval(interval, learning_rate, epoch=self.state.step / steps_per_epoch)
                if is_epoch_end:
                    self._end_epoch(epoch)
                if is_epoch_end or time.monotonic() - checkpoint_time >= 60 * self.config.checkpoint_minutes:
                    self._save_checkpoint()
                    checkpoint_time = time.monotonic()
                meter.reset()
        return self.state

    def train_step(self, inputs: Mapping[str, Tensor], targets: Tensor, learning_rate: float) -> dict[str, Tensor]:
        """Run one optimizer step on this worker's partition of a batch.

        Args:
            inputs: The model's inputs by name, on the device.
            targets: The task's targets, on the device.
            learning_rate: The scheduled learning rate, before the overrides of the parameter groups.

        Returns:
            The results of the task's `compute_loss`, detached, with one value per sample.
        """
        count = self.config.accumulate
        split_inputs = {name: tensor.tensor_split(count) for name, tensor in inputs.items()}
        results = []
        for index, micro_targets in enumerate(targets.tensor_split(count)):
            micro_inputs = {name: splits[index] for name, splits in split_inputs.items()}
            results.append(self._forward_backward(micro_inputs, micro_targets, sync_gradients=index == count - 1))

        if self.config.clip_gradient:
            self._grad_scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), self.config.clip_gradient, foreach=True)
        set_learning_rate(self.optimizer, learning_rate)
        self._grad_scaler.step(self.optimizer)
        self._grad_scaler.update()
        self.optimizer.zero_grad()
        return {name: torch.cat([result[name].detach() for result in results]) for name in results[0]}

    def _forward_backward(
        self, inputs: Mapping[str, Tensor], targets: Tensor, sync_gradients: bool
    ) -> dict[str, Tensor]:
        """Accumulate the gradients of one micro-batch, and return its metrics."""
        model: nn.Module = self.model
        with ExitStack() as stack:
            if self.worker.world_size > 1:
                model = self._ddp_model
                if not sync_gradients:
                    stack.enter_context(self._ddp_model.no_sync())
                if self.config.sync_bn:
                    stack.enter_context(SyncBatchNormMode())
            with self.worker.autocast():
                outputs = model(**inputs)
            sample_metrics = self.task.compute_loss(outputs, targets)
            # DDP averages over workers. This scale turns that into the mean over samples, even for uneven partitions.
            loss = sample_metrics["loss"].sum() * (self.worker.world_size / self.config.batch_size)
            self._grad_scaler.scale(loss).backward()
        return sample_metrics

    def _load_batches(self, sampler: BatchSampler) -> Iterator[Batch[SampleSpec]]:
        """Return this worker's partitions of the batches of all remaining steps."""
        steps = range(self.state.step, self.config.epochs * sampler.steps_per_epoch)
        partitions = (self.worker.get_partition(sampler.get_batch(step)) for step in steps)
        shapes = self.task.input_spec.input_shapes
        return load_batches(partitions, self.task.load_sample, shapes, self.worker.device, self.worker.loader_threads)

    def _seed_step(self, step: int) -> None:
        """Seed dropout for `step`, so that a checkpoint needs no random state."""
        torch.manual_seed(np.random.SeedSequence([self.config.seed, step, self.worker.rank]).generate_state(1)[0])

    def _set_batch_norm_momentum(self, step: int) -> None:
        """Use a cumulative average in the first steps, so that the initial running statistics have no influence."""
        for batch_norm in self._batch_norms:
            batch_norm.momentum = max(BATCH_NORM_MOMENTUM, 1 / (step + 1))

    def _end_epoch(self, epoch: int) -> None:
        """Validate if that is due after `epoch`, decide whether the run is finished, and write the models."""
        state = self.state
        metrics = _average_training_metrics(state.curves, epoch) if epoch > 0 else {}
        validation = None
        is_best = False
        if epoch % self.config.eval_freq == 0 or epoch == self.config.epochs:
            validation = self._validate(epoch)
            is_best = self._record_validation(validation, epoch)
        if validation:
            val_metrics = {f"val/{name}": value for name, value in validation.metrics.items()}
            self._log_metrics(val_metrics)
            metrics |= val_metrics
        state.finished = epoch == self.config.epochs or state.validations_since_best == self.config.patience

        if self.worker.rank == 0:
            write_model(self.job.directory / LAST_MODEL_DIRECTORY, self.model)
            if is_best:
                write_model(self.job.directory / BEST_MODEL_DIRECTORY, self.model)
            if is_best and validation:
                results = state.best | validation.summary | validation.details
                (self.job.directory / BEST_VALIDATION_FILE).write_json(results)
        if validation:
            self._report(EpochEnded(epoch, metrics, is_best, validation.preview_png))
        else:
            self._report(EpochEnded(epoch, metrics, is_best=False))

    def _validate(self, epoch: int) -> ValidationResult | None:
        # All workers validate with the BatchNorm statistics of rank 0, which are the ones that are saved.
        self.worker.broadcast(list(self.model.buffers()))
        validation = self.task.validate(self.model.eval(), self.worker, self._report_progress)
        self.model.train()
        if validation:
            require(
                np.isfinite(validation.sort_key).all(),
                f"The validation loss is not finite after epoch {epoch}. {_DIVERGENCE_HINT}",
            )
        return validation

    def _record_validation(self, validation: ValidationResult | None, epoch: int) -> bool:
        """Update the state, and return whether this epoch is the best. Without validation videos, the latest is."""
        state = self.state
        state.last = {"epoch": epoch, **(validation.metrics if validation else {})}
        state.last_summary = validation.summary if validation else {}
        # A run that kinoray 0.2.0 started may have scored training videos, and such a score is not comparable.
        excluded_count = self.task.val_holdout.excluded_train_count
        if state.excluded_train_count != excluded_count:
            state.best_sort_key = []
        state.excluded_train_count = excluded_count
        if validation is None or validation.sort_key > state.best_sort_key:
            state.best = state.last
            state.best_summary = state.last_summary
            state.best_sort_key = validation.sort_key if validation else []
            state.validations_since_best = 0
            return True
        state.validations_since_best += 1
        if state.validations_since_best % self.config.plateau == 0:
            state.plateau_count += 1
        return False

    def _save_checkpoint(self) -> None:
        if self.worker.rank == 0:
            self.state.grad_scaler = self._grad_scaler.state_dict()
            self._checkpoints.save(self.state, self.model, self.optimizer)

    def _report_progress(self) -> None:
        self._report(Progress(self.state.step))

    def _log_interval(self, interval: _IntervalMetrics, learning_rate: float, epoch: float) -> None:
        self._log_metrics(
            {
                **{f"train/{name}": float(values.mean()) for name, values in interval.sample_metrics.items()},
                "clips_per_second": interval.clips_per_second,
                "data_wait": interval.data_wait_fraction,
                "lr": learning_rate,
                "epoch": epoch,
            }
        )

    def _log_metrics(self, metrics: dict[str, float]) -> None:
        point = {"clips": self.state.step * self.config.batch_size, **metrics}
        self.state.curves.append(point)
        self._report(MetricsLogged(point))

    def _check_losses_finite(self, losses: NDArray, sampler: BatchSampler) -> None:
        """Raise `UserError`, naming the step and the videos, if the latest `losses` (steps, samples) are not finite."""
        rows, columns = np.nonzero(~np.isfinite(losses))
        if len(rows) == 0:
            return
        step = self.state.step - len(losses) + int(rows[0])
        samples = sampler.get_batch(step)
        video_ids = [self.task.dataset[samples[column].video_index].id for column in columns[rows == rows[0]]]
        raise UserError(
            f"The loss is not finite at step {step + 1}, on {format_truncated_list(video_ids, 16)}. {_DIVERGENCE_HINT}"
        )

    def _check_weights_finite(self) -> None:
        weights = [tensor for tensor in self.model.state_dict().values() if tensor.is_floating_point()]
        max_magnitude = nn.utils.get_total_norm(weights, float("inf"))
        require(
            max_magnitude.isfinite(), f"The weights are not finite after step {self.state.step}. {_DIVERGENCE_HINT}"
        )


def run_training(job: TrainJob, worker: WorkerContext, report: EventCallback = ignore_event) -> TrainState:
    """Train `job` on `worker`, passing events to `report`, and return the final state. Each Ray worker calls this."""
    return Trainer(job, worker, report).fit()


def _average_training_metrics(curves: list[dict[str, float]], epoch: int) -> dict[str, float]:
    """Return the means of the training points of the one-based `epoch`, each weighted by its number of steps."""
    points = [point for point in curves if point.get("epoch", 0) > epoch - 1]
    weights = np.diff([epoch - 1, *(point["epoch"] for point in points)])
    return {name: float(np.average([point[name] for point in points], weights=weights)) for name in points[0]}
