"""A training run from start to finish, as seen by the driver. `train_model` is what `kinoray train` calls."""

import statistics
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

from kinoray.cluster.resources import allocate_workers
from kinoray.cluster.session import open_ray_session, share_storage_access
from kinoray.config.train import TrainConfig
from kinoray.console import print_info
from kinoray.locking import OutputKind, lock_output_directory
from kinoray.models.base import ModelLoader, VideoModel
from kinoray.models.family import ModelFamily
from kinoray.models.registry import get_model_class
from kinoray.tasks.holdout import TrainingVideos
from kinoray.tracking.store import check_store_persistent
from kinoray.training.checkpoint import CheckpointStore, TrainState
from kinoray.training.events import Event
from kinoray.training.reporting import log_curves, log_results, open_tracker, print_start_message, report_events
from kinoray.training.run_directory import Run, open_run
from kinoray.training.trainer import TrainJob, run_training


@dataclass(frozen=True, kw_only=True)
class TrainSummary:
    """The result of a run. The field names are the keys of `kinoray train --json`.

    Attributes:
        run: The URI of the run directory.
        mlflow_run: The ID of the MLflow run.
        stopped_early: Whether `--patience` ended the run before its last epoch.
        best: The "epoch" and the metrics of the best validation.
        last: The same for the last validation.
        validation: The `ValidationResult.summary`, such as confidence intervals, under the keys "best" and "last".
        excluded_train_videos: The number of videos that validation left out, because the model was trained on them.
        notes: Sentences that qualify the validation scores.
        parameters: The number of parameters in the model.
        clips_per_second: The median training throughput, or None if no step was trained.
        stages: The summaries of the earlier stages, by name.
    """

    run: str
    mlflow_run: str
    stopped_early: bool
    best: dict[str, float]
    last: dict[str, float]
    validation: dict[str, dict[str, Any]]
    excluded_train_videos: int
    notes: list[str]
    parameters: int
    clips_per_second: float | None
    stages: dict[str, TrainSummary] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """Return the output of `--json`, in which the name of each earlier stage is a top-level key."""
        values = asdict(self)
        del values["stages"]
        return values | {name: summary.to_json() for name, summary in self.stages.items()}


def train_model(family: ModelFamily, config: TrainConfig, open_model: ModelLoader) -> TrainSummary:
    """Train a model with Ray Train, from the latest checkpoint if the run directory has one, and log it to MLflow.

    Args:
        family: The model family.
        config: The family's training options, already validated.
        open_model: Opens the models that `config` names, such as one to fine-tune.

    Returns:
        The summary of the finished run.
    """
    run = open_run(family.name, config)
    jobs = create_jobs(family, run, open_model)
    if config.is_multi_stage:
        return _train_stages(run, jobs)

    ((stage_name, job),) = jobs
    with lock_output_directory(run.directory, OutputKind.RUN), ExitStack() as ray_stack:
        return _train_job(replace(run, stage_name=stage_name), job, ray_stack, write_record=True)


def create_jobs(family: ModelFamily, run: Run, open_model: ModelLoader) -> Iterator[tuple[str | None, TrainJob]]:
    """Return the name and the job of each stage of `run`. Each job must be trained before the next is requested.

    A job inherits the training videos of every model that `family` has opened through `open_model` until then.

    Raises:
        UserError: If the first job cannot be created. It is created at once, before the caller writes anything.
    """
    source_videos: list[TrainingVideos | None] = []

    def open_source_model(location: str) -> VideoModel:
        model = open_model(location)
        source_videos.append(model.metadata.training_videos)
        return model

    stages = get_model_class(family).create_stages(run.config, run.dataset, run.directory, open_source_model)
    if run.config.source_model and not source_videos:
        source_videos.append(None)  # a published checkpoint file, which the family reads itself
    jobs = ((stage.name, TrainJob.from_stage(stage, run.dataset, source_videos)) for stage in stages)
    return chain(iter([next(jobs)]), jobs)  # Unlike a list, an exhausted iterator releases the first model.


def _train_job(run: Run, job: TrainJob, ray_stack: ExitStack, *, write_record: bool) -> TrainSummary:
    """Train one model to the end, in a directory that the caller has locked.

    Ray starts only if there is something left to train. `ray_stack` then holds its session, for later stages to reuse.
    """
    check_store_persistent()
    checkpoints = CheckpointStore(run.directory)
    state = checkpoints.read_state()
    total_steps = job.config.epochs * job.create_batch_sampler().steps_per_epoch
    print_start_message(run, state, total_steps, video_count=len(job.task.train_indices))
    job.add_missing_fingerprints()

    with ExitStack() as stack:
        events: Iterable[Event] = ()
        if not state.finished:
            for note in job.task.val_holdout.notes:
                print_info(note)
            ray_stack.enter_context(open_ray_session(run.directory / "ray.log"))
            events = stack.enter_context(_start_workers(job))
            if write_record:  # only now, so that a command that cannot start does not fix the directory's options
                run.write_record()
        tracker = stack.enter_context(open_tracker(run))  # MLflow is imported while the workers start.
        log_curves(state, tracker)  # A killed driver may not have logged all points of its last checkpoint.
        report_events(run, job.task, events, tracker, total_steps, start_step=state.step)
        state = checkpoints.read_state()
        log_results(run, job.task, state, tracker)

    throughputs = [point["clips_per_second"] for point in state.curves if "clips_per_second" in point]
    return TrainSummary(
        run=run.directory.uri,
        mlflow_run=tracker.run_id,
        stopped_early=state.step < total_steps,
        best=state.best,
        last=state.last,
        validation={"best": state.best_summary, "last": state.last_summary},
        excluded_train_videos=state.excluded_train_count,
        notes=_get_score_notes(job, state),
        parameters=sum(parameter.numel() for parameter in job.model.parameters()),
        clips_per_second=statistics.median(throughputs) if throughputs else None,
    )


def _get_score_notes(job: TrainJob, state: TrainState) -> list[str]:
    """Return the sentences that qualify the validation scores in the final `state` of `job`."""
    holdout = job.task.val_holdout
    if state.excluded_train_count == holdout.excluded_train_count:
        return holdout.notes
    return [
        "This run finished before all of its training videos were known, so its validation scores include some of "
        "them. `kinoray evaluate` leaves them out."
    ]


@contextmanager
def _start_workers(job: TrainJob) -> Iterator[Iterable[Event]]:
    """Start `run_training` on Ray Train workers, and yield the events of rank 0. Needs a Ray session."""
    from kinoray.training.launcher import DistributedJob

    config = job.config
    dataset = job.task.dataset
    allocation = allocate_workers(config.num_workers, config.cpus_per_worker)
    config.check_batch_size(allocation.num_workers)
    with (
        share_storage_access({dataset.directory: dataset.get_version_path()}, job.directory) as storage_access,
        DistributedJob(
            partial(run_training, job),
            allocation,
            storage_access,
            config.precision,
            loader_threads=config.loader_threads,
            min_workers=config.min_workers,
            max_restarts=config.restarts,
            stall_timeout_seconds=60 * config.stall_minutes,
        ) as distributed_job,
    ):
        yield distributed_job


def _train_stages(run: Run, jobs: Iterable[tuple[str | None, TrainJob]]) -> TrainSummary:
    """Train each of `jobs`, given with the name of its stage, as an MLflow run nested under `run`.

    The last stage is in the run's directory, and the others are in subdirectories. The same command therefore skips
    the finished stages, and the run's model is that of the last stage.
    """
    summaries: dict[str, TrainSummary] = {}
    with lock_output_directory(run.directory, OutputKind.RUN), ExitStack() as ray_stack:
        run.write_record()
        with open_tracker(run) as tracker:
            for stage_name, job in jobs:
                assert stage_name is not None, "each stage of a multi-stage run needs a name"
                stage_run = run.create_nested_run(stage_name, job.config, job.directory, tracker.run_id)
                with ExitStack() as lock_stack:
                    if job.directory != run.directory:
                        lock_stack.enter_context(lock_output_directory(job.directory, OutputKind.RUN))
                    summaries[stage_name] = _train_job(stage_run, job, ray_stack, write_record=False)
            log_results(run, job.task, CheckpointStore(run.directory).read_state(), tracker)
    _, last_summary = summaries.popitem()
    return replace(last_summary, mlflow_run=tracker.run_id, stages=summaries)
