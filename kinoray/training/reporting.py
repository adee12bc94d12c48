"""Reporting a run to the console and to MLflow. This runs in the driver, the process that the user started."""

from collections.abc import Iterable
from dataclasses import asdict
from importlib import import_module

from kinoray.console import print_info, track_progress
from kinoray.errors import pluralize
from kinoray.tasks.base import Task
from kinoray.tasks.metric_formats import EPOCH_METRICS
from kinoray.tracking.tracker import Tracker, import_model_logging
from kinoray.training.checkpoint import TrainState
from kinoray.training.events import EpochEnded, Event, MetricsLogged, Progress, WorkersStarted
from kinoray.training.run_directory import Run
from kinoray.training.trainer import BEST_MODEL_DIRECTORY, BEST_VALIDATION_FILE

PREVIEW_DIRECTORY = "pictures"  # in the run directory, and among the MLflow artifacts

_UNLOGGED_OPTIONS = ("name", "parent_run", "dry_run", "json")


def open_tracker(run: Run) -> Tracker:
    """Start or resume the MLflow run of `run`, log its options and dataset, and return its context manager."""
    config = run.config
    data_digest = run.dataset.manifest.digest
    parameters = {name: value for name, value in asdict(config).items() if name not in _UNLOGGED_OPTIONS}
    parameters |= config.get_hyperparameters()
    parameters |= {"job": run.family_name, "out": run.directory.uri, "data_digest": data_digest}
    if run.stage_name:
        parameters["stage"] = run.stage_name

    tracker = Tracker(config.experiment, config.name or run.directory.name, run.key, config.parent_run)
    tracker.log_parameters(parameters)
    tracker.log_dataset(run.dataset.directory, data_digest)
    return tracker


def print_start_message(run: Run, state: TrainState, total_steps: int, video_count: int) -> None:
    """Print whether `run` starts, resumes from `state`, or is finished. It trains on `video_count` videos."""
    if state.finished:
        print_info(f"{run.directory} is already finished.")
    elif state.step > 0:
        print_info(f"Resuming {run.directory} at step {state.step:,} of {total_steps:,}.")
    elif total_steps == 0:
        print_info(
            f"The {run.stage_name} stage has no trainable parameters, so it is only validated. "
            f"Output directory: {run.directory}"
        )
    else:
        subject = f"the {run.stage_name} stage" if run.stage_name else run.family_name
        print_info(
            f"Training {subject} (preset {run.config.preset}) on {pluralize(video_count, 'video')} "
            f"for {pluralize(run.config.epochs, 'epoch')}. Output directory: {run.directory}"
        )


def report_events(
    run: Run, task: Task, events: Iterable[Event], tracker: Tracker, total_steps: int, start_step: int
) -> None:
    """Print the `events` of `run` and log them to `tracker`, with a progress bar from `start_step` to `total_steps`."""
    # `log_results` needs these imports. They take seconds, which the driver has to spare while the workers start.
    import_module("matplotlib.figure")
    import_model_logging()

    has_started = False
    with track_progress("Training", total_steps, "steps", start_step) as update_progress:
        for event in events:
            match event:
                case Progress(step):
                    update_progress(step)
                case WorkersStarted(hardware):
                    action = "Restarted from the last checkpoint" if has_started else "Running"
                    print_info(f"{action} on {hardware}.")
                    tracker.set_tag("kinoray.hardware", hardware)
                    has_started = True
                case MetricsLogged(metrics):
                    tracker.log_metrics(metrics)
                case EpochEnded():
                    if event.preview_png:
                        path = run.directory / PREVIEW_DIRECTORY / f"epoch-{event.epoch:04}.png"
                        path.write_bytes(event.preview_png)
                        tracker.log_artifact(path, PREVIEW_DIRECTORY)
                    print_info(_format_epoch(event, run.config.epochs, task.best_metric))


def log_curves(state: TrainState, tracker: Tracker) -> None:
    """Log the curves in `state` to `tracker`, which skips the points that MLflow already has."""
    for point in state.curves:
        tracker.log_metrics(point)


def log_results(run: Run, task: Task, state: TrainState, tracker: Tracker) -> None:
    """Log the final `state` of `run` to `tracker`, with its best model and the validation plots of `task`."""
    log_curves(state, tracker)
    clip_count = state.curves[-1]["clips"] if state.curves else 0
    best_metrics = {f"best/{name}": value for name, value in state.best.items()}
    tracker.log_metrics({"clips": clip_count, "excluded_train_videos": state.excluded_train_count} | best_metrics)
    tracker.log_model(run.directory / BEST_MODEL_DIRECTORY, task.name)

    validation_path = run.directory / BEST_VALIDATION_FILE
    if validation_path.is_file():
        tracker.log_artifact(validation_path)
        for filename, png in task.plot_validation(validation_path.read_json()).items():
            (run.directory / filename).write_bytes(png)
            tracker.log_artifact(run.directory / filename)


def _format_epoch(event: EpochEnded, epoch_count: int, best_metric: str) -> str:
    width = len(str(epoch_count))
    columns = [f"epoch {event.epoch:{width}}/{epoch_count}"]
    names = dict.fromkeys([*EPOCH_METRICS, f"val/{best_metric}"])
    columns += [f"{name} {event.metrics[name]:.3f}" for name in names if name in event.metrics]
    if "clips_per_second" in event.metrics:
        columns.append(f"{event.metrics['clips_per_second']:.1f} clips/s")
    if event.is_best:
        columns.append("best")
    return "  ".join(columns)
