"""The trials of a sweep: their directories, their cluster resources and their subprocesses."""

import json
import re
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from typing import Any, Self

from kinoray.cluster.environment import build_subprocess_environment
from kinoray.cluster.resources import allocate_workers, get_local_memory_bytes, get_max_nodes
from kinoray.config.options import get_options
from kinoray.config.train import TrainConfig
from kinoray.data.dataset import read_manifest
from kinoray.hashing import compute_digest
from kinoray.models.family import ModelFamily
from kinoray.storage import StoragePath
from kinoray.training.command_line import format_options, format_train_arguments
from kinoray.training.sweep.plan import REPLICATE_OPTIONS, SweepPlan

# On the submitting node, for the driver of a trial, Ray Train's controller processes and possibly a worker.
MEMORY_PER_TRIAL_BYTES = 3e9
MAX_DIRECTORY_LABEL_LENGTH = 80

_ERROR_PREFIX = "Error: "  # As `console.print_error` writes it.


@dataclass(frozen=True)
class Trial:
    """One training run of a sweep.

    Attributes:
        config: The training config, with `name` and `out` set.
        directory: The run directory.
        data_digest: The digest of the dataset when the sweep started.
        grid_values: The options that the grid set, or None for a stage that several trials share.
        dependencies: The shared stages that must finish before this trial starts.
    """

    config: TrainConfig
    directory: StoragePath
    data_digest: str
    grid_values: dict[str, Any] | None
    dependencies: Sequence[Trial] = ()

    @property
    def log_path(self) -> StoragePath:
        """The file that holds the stderr of the trial."""
        return StoragePath(f"{self.directory.uri}.log")

    @property
    def summary_path(self) -> StoragePath:
        """The file that holds the `--json` output of the trial, which exists once the trial has succeeded."""
        return StoragePath(f"{self.directory.uri}.json")

    def read_summary(self) -> dict[str, Any] | None:
        """Return the content of `summary_path`, or None if the trial has not succeeded or its run was deleted."""
        if self.summary_path.is_file() and self.directory.is_directory():
            return self.summary_path.read_json()
        return None


def create_trials(plan: SweepPlan, sweep_directory: StoragePath) -> list[Trial]:
    """Return the trials of `plan` in `sweep_directory`: first the shared stages, then one for each grid point.

    The name of a trial's directory ends in a digest of its hyperparameters and its dataset. A resumed sweep therefore
    finds its finished trials after the grid has grown, and never mixes results from two versions of a dataset.
    """
    existing_names = sweep_directory.list_names()
    dataset_uris = dict.fromkeys(point.config.data for point in plan.points)
    data_digests = {uri: read_manifest(StoragePath.parse(uri)).digest for uri in dataset_uris}
    trials_by_digest: dict[str, Trial] = {}

    def add_trial(
        config: TrainConfig, name: str, grid_values: dict[str, Any] | None, dependencies: Sequence[Trial] = ()
    ) -> Trial:
        data_digest = data_digests[config.data]
        digest = _compute_trial_digest(config, data_digest, grid_values or {})
        directory = sweep_directory / _choose_directory_name(name, digest, existing_names)
        config = replace(config, name=name, out=directory.uri)
        return trials_by_digest.setdefault(digest, Trial(config, directory, data_digest, grid_values, dependencies))

    for point in plan.points:
        replicate_values = {name: value for name, value in point.grid_values.items() if name in REPLICATE_OPTIONS}
        stage_trials = {
            stage: add_trial(stage_config, f"{stage} {format_options(replicate_values)}".strip(), grid_values=None)
            for stage, stage_config in point.config.get_shared_stages().items()
        }
        stage_options: dict[str, Any] = {stage: trial.directory.uri for stage, trial in stage_trials.items()}
        add_trial(
            replace(point.config, **stage_options),
            format_options(point.grid_values) or plan.family.name,
            point.grid_values,
            dependencies=list(stage_trials.values()),
        )
    return sorted(trials_by_digest.values(), key=lambda trial: trial.grid_values is not None)


def allocate_resources(trials: Sequence[Trial], max_concurrency: int | None) -> tuple[list[Trial], int]:
    """Divide the cluster among `trials`. This requires a Ray session.

    Unless its config says otherwise, a trial gets one worker and, on a cluster without GPUs, an equal part of the CPUs.

    Args:
        trials: The trials that remain to be run.
        max_concurrency: The maximum number of concurrent trials. By default it depends on this node's memory.

    Returns:
        The trials with `num_workers` and `cpus_per_worker` set, and the number of them that can run concurrently.
    """
    nodes = get_max_nodes()
    cpu_count = sum(node.cpus for node in nodes)
    max_concurrency = max_concurrency or int(get_local_memory_bytes() // MEMORY_PER_TRIAL_BYTES)
    target_concurrency = max(1, min(len(trials), max_concurrency))

    concurrency = target_concurrency
    allocated_trials = []
    for trial in trials:
        allocation = allocate_workers(trial.config.num_workers or 1, trial.config.cpus_per_worker)
        if not allocation.use_gpu and not trial.config.cpus_per_worker:
            cpu_limit = max(1, cpu_count // (allocation.num_workers * target_concurrency))
            allocation = replace(allocation, cpus_per_worker=min(allocation.cpus_per_worker, cpu_limit))
        # A fraction of a CPU cannot be expressed as an option. With None, the trial arrives at the same fraction.
        cpus_per_worker = int(allocation.cpus_per_worker) or None
        config = replace(trial.config, num_workers=allocation.num_workers, cpus_per_worker=cpus_per_worker)
        allocated_trials.append(replace(trial, config=config))
        concurrency = min(concurrency, allocation.count_worker_slots(nodes) // allocation.num_workers)
    return allocated_trials, max(1, concurrency)


class TrialRunner:
    """A context manager that runs trials on the current Ray session, and terminates any that still run on exit.

    Each trial is a `kinoray train` subprocess, so that a crash affects only that trial.

    Args:
        family: The model family of the trials.
        concurrency: The maximum number of concurrent trials.
        parent_run_id: The MLflow run of the sweep, under which the trials are nested.
    """

    def __init__(self, family: ModelFamily, concurrency: int, parent_run_id: str) -> None:
        import ray

        self._family = family
        self._parent_run_id = parent_run_id
        self._environment = build_subprocess_environment({"RAY_ADDRESS": ray.get_runtime_context().gcs_address})
        self._thread_pool = ThreadPoolExecutor(concurrency)
        self._futures: dict[StoragePath, Future[str | None]] = {}
        self._processes: list[subprocess.Popen[str]] = []
        self._is_closed = False
        self._process_lock = threading.Lock()  # Guards `_processes` and `_is_closed`.

    def run_trials(self, trials: Sequence[Trial]) -> Iterator[tuple[Trial, str | None]]:
        """Yield each of `trials` when it ends, with its error message, or None if it succeeded.

        A dependency that has not succeeded yet must precede its dependents in `trials`.
        """
        trials_by_future = {}
        for trial in trials:
            future = self._thread_pool.submit(self._run_trial, trial)
            self._futures[trial.directory] = future
            trials_by_future[future] = trial
        for future in as_completed(trials_by_future):
            yield trials_by_future[future], future.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._thread_pool.shutdown(wait=False, cancel_futures=True)
        with self._process_lock:
            self._is_closed = True
            for process in self._processes:
                process.terminate()
        self._thread_pool.shutdown()

    def _run_trial(self, trial: Trial) -> str | None:
        for dependency in trial.dependencies:
            future = self._futures.get(dependency.directory)
            error = future.result() if future else None
            if error:
                return f"its stage `{dependency.config.name}` failed: {error}"
        if read_manifest(StoragePath.parse(trial.config.data)).digest != trial.data_digest:
            return "the dataset has changed since the sweep started"

        with self._process_lock:
            if self._is_closed:
                return "the sweep was interrupted"
            process = self._start_process(trial)
            self._processes.append(process)
        stdout, stderr = process.communicate()
        trial.log_path.write_bytes(stderr.encode())
        if process.returncode:
            return _extract_error_message(stderr) or f"exit code {process.returncode}"
        trial.summary_path.write_json(json.loads(stdout))
        return None

    def _start_process(self, trial: Trial) -> subprocess.Popen[str]:
        # The values from a --config file are already in the config, so the trial does not read that file again.
        config = replace(trial.config, config=None, parent_run=self._parent_run_id, json=True)
        arguments = format_train_arguments(self._family, config)
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "kinoray", "train", self._family.name, *arguments],
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )


def _compute_trial_digest(config: TrainConfig, data_digest: str, grid_values: dict[str, Any]) -> str:
    # A grid may vary options that are not hyperparameters, such as num_workers. Those trials must be distinct too.
    options = get_options(config)
    runtime_values = {name: value for name, value in grid_values.items() if not options[name].is_hyperparameter}
    return compute_digest(config.get_hyperparameters(), data_digest, runtime_values)[:8]


def _choose_directory_name(trial_name: str, digest: str, existing_names: Sequence[str]) -> str:
    # An earlier version of the grid may have created the same trial under a different name.
    for name in existing_names:
        if name.endswith(f"-{digest}"):
            return name
    label = re.sub(r"[^a-zA-Z0-9_.=,]+", "-", trial_name)[:MAX_DIRECTORY_LABEL_LENGTH]
    return f"{label}-{digest}"


def _extract_error_message(stderr: str) -> str:
    """Return the user error in `stderr`, or else its last line, which for a traceback is the exception."""
    lines = stderr.strip().splitlines()
    for line in reversed(lines):
        if line.startswith(_ERROR_PREFIX):
            return line.removeprefix(_ERROR_PREFIX)
    return lines[-1] if lines else ""
