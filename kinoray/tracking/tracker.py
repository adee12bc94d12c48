"""Logs a training run or a sweep to MLflow from the driver, through a queue that retries failed requests."""

import json
import queue
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from types import TracebackType
from typing import Any, Self

from kinoray.cluster.services import redact_credentials
from kinoray.console import print_info, print_warning
from kinoray.storage import StoragePath
from kinoray.tracking.store import (
    RUN_KEY_TAG,
    create_client,
    find_run,
    get_or_create_experiment,
    get_version_tags,
    translate_mlflow_errors,
)

RETRY_INTERVAL_SECONDS = 2
MAX_CONSECUTIVE_REJECTIONS = 3

Request = Callable[[], object]

MAX_RUN_NAME_LENGTH = 250  # The column width in MLflow's database schema.
FLUSH_TIMEOUT_SECONDS = 300  # How long a job that has finished waits for an unavailable server.


class RetryQueue:
    """A FIFO queue of MLflow requests that never blocks or fails its caller.

    A failed request is retried indefinitely while the store is unavailable. A request that fails although the
    store is available counts as rejected, and is dropped after MAX_CONSECUTIVE_REJECTIONS attempts.

    Args:
        health_check: A request that fails only while the store is unavailable.
    """

    def __init__(self, health_check: Request) -> None:
        self._health_check = health_check
        self._requests: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._unavailable_since: float | None = None
        # Counted across requests: a deleted run rejects every request, and must not cause a delay for each one.
        self._consecutive_rejections = 0
        self._thread = threading.Thread(target=self._process_requests, daemon=True)
        self._thread.start()

    def put(self, request: Request) -> None:
        """Enqueue `request`. It must be idempotent, because it is sent again if its response is lost."""
        self._requests.put(request)

    def close(self, timeout_seconds: float) -> bool:
        """Wait for the pending requests, and return whether all were processed.

        There is no time limit while the store is available; `timeout_seconds` limits the wait during an outage.
        """
        self._requests.put(None)
        close_time = time.monotonic()
        while self._thread.is_alive():
            outage_start = self._unavailable_since
            if outage_start is not None and time.monotonic() - max(close_time, outage_start) > timeout_seconds:
                return False
            self._thread.join(0.1)
        return True

    def _process_requests(self) -> None:
        for request in iter(self._requests.get, None):
            self._send_with_retries(request)
            if self._unavailable_since is not None:
                self._unavailable_since = None
                print_info("MLflow is available again.")

    def _send_with_retries(self, request: Request) -> None:
        while error := _try_request(request):
            reason = redact_credentials(error)
            is_store_available = _try_request(self._health_check) is None
            if is_store_available:
                self._consecutive_rejections += 1
                if self._consecutive_rejections == MAX_CONSECUTIVE_REJECTIONS:
                    print_warning(f"MLflow rejected a record. Run the same command again to retry it. {reason}")
                if self._consecutive_rejections >= MAX_CONSECUTIVE_REJECTIONS:
                    return
            elif self._unavailable_since is None:
                self._unavailable_since = time.monotonic()
                print_warning(f"MLflow is unavailable. The job continues, and its records are queued. ({reason})")
            time.sleep(RETRY_INTERVAL_SECONDS)
        self._consecutive_rejections = 0


def _try_request(request: Request) -> Exception | None:
    """Send `request`, and return its exception, or None on success."""
    try:
        request()
    except Exception as error:  # A tracking failure of any type must not stop training.
        return error
    return None


class Tracker:
    """A context manager for one MLflow run, which it resumes or creates.

    Only the constructor blocks. The logging methods enqueue their requests, and exiting the context flushes the
    queue and sets the final status of the run.

    Args:
        experiment: The experiment for a new run.
        run_name: The name for a new run.
        run_key: The key from the output directory. An existing run with this key is resumed.
        parent_run_id: The run under which a new run is nested, if any.
    """

    def __init__(self, experiment: str, run_name: str, run_key: str, parent_run_id: str | None = None) -> None:
        with translate_mlflow_errors():
            client = create_client()
            run = find_run(client, run_key)
            if run is None:
                tags = {RUN_KEY_TAG: run_key, **get_version_tags()}
                if parent_run_id:
                    tags["mlflow.parentRunId"] = parent_run_id
                experiment_id = get_or_create_experiment(client, experiment)
                run = client.create_run(experiment_id, tags=tags, run_name=run_name[:MAX_RUN_NAME_LENGTH])
            self.run_id: str = run.info.run_id
            client.update_run(self.run_id, "RUNNING")
            self._last_logged_steps = {
                name: max(metric.step for metric in client.get_metric_history(self.run_id, name))
                for name in run.data.metrics
            }
        self._client = client
        self._logged_parameter_names = set(run.data.params)
        self._queue = RetryQueue(health_check=partial(client.get_run, self.run_id))

    def log_parameters(self, parameters: Mapping[str, object]) -> None:
        """Log `parameters`. MLflow parameters are immutable, so a resumed run keeps its original values."""
        from mlflow.entities import Param

        new_parameters = [
            Param(name, str(value)) for name, value in parameters.items() if name not in self._logged_parameter_names
        ]
        self._enqueue(self._client.log_batch, params=new_parameters)

    def log_dataset(self, directory: StoragePath, digest: str) -> None:
        """Log version `digest` of the dataset in `directory` as the input of the run."""
        from mlflow.entities import Dataset, DatasetInput

        dataset = Dataset(directory.name, digest, source_type="local", source=json.dumps({"uri": directory.uri}))
        self._enqueue(self._client.log_inputs, [DatasetInput(dataset)])

    def log_metrics(self, point: Mapping[str, float]) -> None:
        """Log the metrics in `point`, except those that are already logged at its step or a later one.

        The MLflow step is `point["clips"]`, the number of training clips seen, so that the curves of runs with
        different batch sizes are aligned.
        """
        from mlflow.entities import Metric

        step = int(point["clips"])
        timestamp_ms = int(time.time() * 1000)
        metrics = []
        for name, value in point.items():
            if name != "clips" and step > self._last_logged_steps.get(name, -1):
                self._last_logged_steps[name] = step
                metrics.append(Metric(name, value, timestamp_ms, step))
        if metrics:
            self._enqueue(self._client.log_batch, metrics)

    def set_tag(self, name: str, value: object) -> None:
        """Set the tag `name` of the run to `value`."""
        self._enqueue(self._client.set_tag, name, value)

    def log_artifact(self, file: StoragePath, artifact_path: str | None = None) -> None:
        """Upload `file` to the artifact root of the run, or to its subdirectory `artifact_path`."""

        def upload_file() -> None:
            with file.as_local_file() as local_path:
                self._client.log_artifact(self.run_id, str(local_path), artifact_path)

        self._queue.put(upload_file)

    def log_model(self, directory: StoragePath, task_name: str) -> None:
        """Log the model in `directory` as an MLflow model with the signature of the task `task_name`."""
        from kinoray.tracking.logged_model import log_model

        self._queue.put(partial(log_model, self._client, self.run_id, directory, task_name))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        exception_type: type[BaseException] | None,
        exception: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if exception_type is None:
            status = "FINISHED"
        elif exception_type is KeyboardInterrupt:
            status = "KILLED"
        else:
            status = "FAILED"
        self._enqueue(self._client.set_terminated, status)

        timeout_seconds = FLUSH_TIMEOUT_SECONDS if exception_type is None else 0
        if not self._queue.close(timeout_seconds):
            print_warning(
                "The latest records of this run are not in MLflow. "
                "When MLflow is available, run the same command again to send them."
            )

    def _enqueue(self, client_method: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        self._queue.put(partial(client_method, self.run_id, *args, **kwargs))


def import_model_logging() -> None:
    """Import the modules behind `Tracker.log_model`, which takes seconds, at a time when the caller is idle."""
    import_module("kinoray.tracking.logged_model")
