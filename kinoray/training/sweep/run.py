"""Runs or resumes a sweep: its directory, its parent run in MLflow, its remaining trials and its report."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from kinoray.cluster.session import open_ray_session
from kinoray.console import print_info
from kinoray.data.dataset import read_manifest
from kinoray.errors import check_format_version, pluralize
from kinoray.hashing import compute_digest
from kinoray.locking import OutputKind, lock_output_directory
from kinoray.storage import StoragePath
from kinoray.tracking.tracker import Tracker
from kinoray.training.sweep.plan import SweepPlan
from kinoray.training.sweep.report import TrialGroup, create_table, group_trials, write_report
from kinoray.training.sweep.trials import Trial, TrialRunner, allocate_resources, create_trials

FORMAT_VERSION = 1
SWEEP_RECORD_FILE = "sweep.json"


@dataclass(frozen=True)
class SweepResult:
    """The outcome of a sweep.

    Attributes:
        directory: The sweep directory.
        mlflow_run_id: The MLflow run under which the trials are nested.
        trials: All trials, including shared stages and those that an earlier command finished.
        errors: The error message of each failed trial, by the path of its log.
        groups: The results, aggregated over seeds and folds.
        report_files: The table and the plot.
    """

    directory: StoragePath
    mlflow_run_id: str
    trials: list[Trial]
    errors: dict[StoragePath, str]
    groups: list[TrialGroup]
    report_files: list[StoragePath]

    def to_json(self) -> dict[str, Any]:
        """Return the `--json` output of `kinoray sweep`."""
        trials = [
            {"name": trial.config.name, "error": self.errors.get(trial.log_path), **(trial.read_summary() or {})}
            for trial in self.trials
        ]
        return {
            "sweep": self.directory.uri,
            "mlflow_run": self.mlflow_run_id,
            "table": create_table(self.groups),
            "trials": trials,
        }


@contextmanager
def execute_sweep(plan: SweepPlan, output_directory: str | None, max_concurrency: int | None) -> Iterator[SweepResult]:
    """Run the trials of `plan` that have not succeeded yet, and write the report. A failed trial stops no other.

    The result is yielded before the MLflow run ends, which can take minutes if the server is unavailable. An exception
    in the block marks that run as failed.

    Args:
        plan: The sweep to run.
        output_directory: The sweep directory. By default its name is derived from the file, options and dataset.
        max_concurrency: The maximum number of concurrent trials. By default it depends on the available resources.
    """
    dataset_directory = StoragePath.parse(plan.points[0].config.data)
    data_digest = read_manifest(dataset_directory).digest
    hyperparameters = plan.base_config.get_hyperparameters()
    sweep_name = plan.path.stem
    default_directory = f"runs/{sweep_name}-{compute_digest(hyperparameters, data_digest)[:8]}"
    directory = StoragePath.parse(output_directory or default_directory)

    with (
        lock_output_directory(directory, OutputKind.SWEEP),
        Tracker(plan.base_config.experiment, f"sweep {sweep_name}", _get_or_create_run_key(directory)) as tracker,
    ):
        trials = create_trials(plan, directory)
        grid_options = plan.grid_options
        fixed_hyperparameters = {name: value for name, value in hyperparameters.items() if name not in grid_options}
        tracker.log_parameters(fixed_hyperparameters | {"job": plan.family.name, "out": directory.uri})
        tracker.log_dataset(dataset_directory, data_digest)
        tracker.log_artifact(StoragePath.parse(plan.path))

        errors = _run_pending_trials(plan, trials, directory, max_concurrency, tracker.run_id)

        groups = group_trials(trials)
        report_files = write_report(groups, directory, sweep_name)
        for file in report_files:
            tracker.log_artifact(file)
        yield SweepResult(directory, tracker.run_id, trials, errors, groups, report_files)


def _get_or_create_run_key(directory: StoragePath) -> str:
    """Return the key in sweep.json, which links the sweep in `directory` to its MLflow run."""
    path = directory / SWEEP_RECORD_FILE
    if not path.is_file():
        path.write_json({"format_version": FORMAT_VERSION, "key": uuid.uuid4().hex})
    record = path.read_json()
    check_format_version(record["format_version"], FORMAT_VERSION, directory)
    return record["key"]


def _run_pending_trials(
    plan: SweepPlan, trials: Sequence[Trial], directory: StoragePath, max_concurrency: int | None, parent_run_id: str
) -> dict[StoragePath, str]:
    """Run those of `trials` that have no summary, and return the error of each failed one by the path of its log."""
    pending_trials = [trial for trial in trials if not trial.read_summary()]
    if not pending_trials:
        print_info(f"The sweep in {directory} has already finished.")
        return {}

    errors = {}
    finished_count = len(trials) - len(pending_trials)
    with open_ray_session(directory / "ray.log"):
        pending_trials, concurrency = allocate_resources(pending_trials, max_concurrency)
        skipped_note = f" ({finished_count} already finished)" if finished_count else ""
        print_info(
            f"Running {pluralize(len(pending_trials), 'trial')}{skipped_note}, {concurrency} at a time, in {directory}."
        )
        with TrialRunner(plan.family, concurrency, parent_run_id) as runner:
            for trial, error in runner.run_trials(pending_trials):
                finished_count += 1
                status = "finished"
                if error:
                    errors[trial.log_path] = error
                    status = f"failed: {error}"
                print_info(f"{finished_count}/{len(trials)} trials  {trial.config.name}: {status}")
    return errors
