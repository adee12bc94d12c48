"""Running a function on Ray Train workers, and receiving the events of rank 0.

This module imports Ray, so import it only inside a Ray session.
"""

import pickle
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, Self

import ray
import ray.cloudpickle
import ray.train
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kinoray.cluster.environment import set_worker_health_check_timeout
from kinoray.cluster.resources import WorkerAllocation
from kinoray.cluster.session import StorageAccess
from kinoray.config.train import Precision
from kinoray.console import print_info
from kinoray.device import WorkerContext
from kinoray.errors import UserError, pluralize
from kinoray.training.events import Event, EventCallback, EventQueue
from kinoray.training.worker import ProcessGroupConfig, WorkerResult, WorkerSpec, run_worker

POLL_INTERVAL_SECONDS = 0.25
RESOURCE_NOTICE_DELAY_SECONDS = 60
SHUTDOWN_TIMEOUT_SECONDS = 3


class DistributedJob[Result]:
    """A context manager that runs `function(worker, report)` on every worker. The workers start at construction.

    Iterate over the job to receive the events of rank 0. After the last one, `result` is what `function` returned
    on rank 0. A `UserError` on any worker is raised from the iteration.

    Args:
        function: The picklable worker function. After a restart, it is called again from the beginning.
        allocation: The number of workers, and the resources of each.
        storage_access: The storage credentials, and the paths that every node must see.
        precision: The compute precision.
        loader_threads: The number of data-loading threads in each worker, by default one per core.
        min_workers: Continue with as few as this many workers while nodes are unavailable.
        max_restarts: The number of worker failures to tolerate.
        stall_timeout_seconds: A worker that reports no event for this long counts as failed.
    """

    result: Result

    def __init__(
        self,
        function: Callable[[WorkerContext, EventCallback], Result],
        allocation: WorkerAllocation,
        storage_access: StorageAccess,
        precision: Precision,
        *,
        loader_threads: int | None = None,
        min_workers: int | None = None,
        max_restarts: int = 3,
        stall_timeout_seconds: float | None = None,
    ) -> None:
        self._allocation = allocation
        self._ray_train_directory = tempfile.TemporaryDirectory(prefix="kinoray-", ignore_cleanup_errors=True)
        self._spec = WorkerSpec(
            event_queue=_start_event_queue(),
            # As a reference to bytes, the function costs the controller neither the weights nor the import of torch.
            function_ref=ray.put(ray.cloudpickle.dumps(function)),
            storage_access=storage_access,
            precision=precision,
            cpu_count=max(1, int(allocation.cpus_per_worker)),
            loader_threads=loader_threads,
            stall_timeout_seconds=stall_timeout_seconds,
        )
        if stall_timeout_seconds:
            set_worker_health_check_timeout(stall_timeout_seconds)  # for a worker whose whole process is suspended
        trainer = _create_ray_trainer(self._spec, allocation, min_workers, max_restarts, self._ray_train_directory.name)
        self._fit_future: Future[object] = Future()
        threading.Thread(target=self._fit, args=[trainer], daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: Any) -> None:
        # Ray holds a job's resources for three minutes, unless the controller has time to release them.
        if error_type is None:
            timeout = None
        elif error_type is KeyboardInterrupt:
            timeout = 0
        else:
            timeout = SHUTDOWN_TIMEOUT_SECONDS
        with self._ray_train_directory:
            wait([self._fit_future], timeout)

    def __iter__(self) -> Iterator[Event]:
        notice_time: float | None = time.monotonic() + RESOURCE_NOTICE_DELAY_SECONDS
        while True:
            has_ended = self._fit_future.done()  # checked before the queue is drained, so that no message is lost
            for pickled_message in ray.get(self._spec.event_queue.drain.remote()):
                notice_time = None
                message = pickle.loads(pickled_message)
                if isinstance(message, UserError):
                    raise message
                if isinstance(message, WorkerResult):
                    self.result = message.value
                    return
                yield message
            if has_ended:
                error = self._fit_future.exception()
                raise UserError(f"The workers failed, and the restart limit is reached.\n{error}") from error
            if notice_time is not None and time.monotonic() > notice_time:
                print_info(_format_resource_notice(self._allocation))
                notice_time = None
            time.sleep(POLL_INTERVAL_SECONDS)

    def _fit(self, trainer: DataParallelTrainer) -> None:
        try:
            self._fit_future.set_result(trainer.fit())
        except BaseException as error:
            self._fit_future.set_exception(error)


def _start_event_queue() -> Any:
    """Start the `EventQueue` actor on the driver's node, where it survives the loss of any worker node."""
    driver_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(num_cpus=0, scheduling_strategy=driver_node)(EventQueue).remote()  # type: ignore[call-overload]


def _create_ray_trainer(
    spec: WorkerSpec, allocation: WorkerAllocation, min_workers: int | None, max_restarts: int, storage_path: str
) -> DataParallelTrainer:
    worker_count: Any = allocation.num_workers
    if min_workers and min_workers < allocation.num_workers:
        worker_count = (min_workers, allocation.num_workers)
    resources = {"CPU": allocation.cpus_per_worker}
    if allocation.use_gpu:
        resources["GPU"] = 1
    return DataParallelTrainer(
        # `spec` holds credentials. Ray would show a `train_loop_config` on its dashboard.
        lambda: run_worker(spec),
        backend_config=ProcessGroupConfig("nccl" if allocation.use_gpu else "gloo"),
        scaling_config=ray.train.ScalingConfig(
            num_workers=worker_count, use_gpu=allocation.use_gpu, resources_per_worker=resources
        ),
        run_config=ray.train.RunConfig(
            # kinoray manages the checkpoints. Given a name that it has seen before, Ray Train would resume by itself.
            name=uuid.uuid4().hex,
            storage_path=storage_path,
            failure_config=ray.train.FailureConfig(max_failures=max_restarts),
            # The worker function runs in a thread, and only glibc's main arena retains large blocks for reuse.
            worker_runtime_env={"env_vars": {"MALLOC_ARENA_MAX": "1"}},  # type: ignore[call-arg]
        ),
    )


def _format_resource_notice(allocation: WorkerAllocation) -> str:
    free_resources = ray.available_resources()
    requested = _format_resource(allocation.cpus_per_worker, "CPU")
    free = _format_resource(free_resources.get("CPU", 0), "CPU")
    if allocation.use_gpu:
        requested += ", 1 GPU"
        free += f" and {_format_resource(free_resources.get('GPU', 0), 'GPU')}"
    return (
        f"Waiting for resources: {pluralize(allocation.num_workers, 'worker')} × ({requested}) requested, "
        f"{free} free. `kinoray cluster status` lists the running jobs."
    )


def _format_resource(amount: float, unit: str) -> str:
    return f"1 {unit}" if amount == 1 else f"{amount:g} {unit}s"
