"""Chooses between local and Ray execution, and maps a function over items with threads or with Ray Data."""

import pickle
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from enum import Enum, auto
from typing import Any, Self

from kinoray.cluster.environment import set_gc_thresholds
from kinoray.cluster.resources import count_cpus_for_cpu_tasks, is_autoscaling
from kinoray.cluster.session import (
    StorageAccess,
    get_cluster_address,
    is_ray_available,
    open_ray_session,
    share_storage_access,
)
from kinoray.errors import UserError
from kinoray.storage import StoragePath

MAX_TASK_RETRIES = 3  # For a task whose worker dies. By default Ray Data retries indefinitely.


class SmallJobPolicy(Enum):
    """Where to run a job that is too small to justify starting a private Ray instance."""

    LOCAL = auto()  # Always in this process.
    CLUSTER = auto()  # On the cluster, if `get_cluster_address` finds one.
    ANY_RAY = auto()  # On Ray if `is_ray_available`, which includes an open session and RAY_ADDRESS=local.


def should_use_ray(
    *, is_large_job: bool, num_workers: int | None = None, small_job_policy: SmallJobPolicy = SmallJobPolicy.LOCAL
) -> bool:
    """Return whether a job should run on Ray rather than in this process.

    Args:
        is_large_job: Whether the job needs Ray's resources, or gains more from them than Ray's startup costs.
        num_workers: The number of Ray workers that the user requested, which overrides the other arguments.
            0 selects this process.
        small_job_policy: Where the job runs if it is not large.
    """
    if num_workers is not None:
        return num_workers > 0
    if is_large_job:
        return True
    match small_job_policy:
        case SmallJobPolicy.LOCAL:
            return False
        case SmallJobPolicy.CLUSTER:
            return get_cluster_address() is not None
        case SmallJobPolicy.ANY_RAY:
            return is_ray_available()


def map_items_in_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    thread_count: int,
    cancel: Callable[[], None] | None = None,
) -> Generator[Result]:
    """Yield `function(item)` for all `items` in order of completion, using `thread_count` threads.

    When the generator finishes or is closed, it calls `cancel`, which must interrupt any running calls.
    It then drops the pending items and joins the threads.
    """
    pool = ThreadPoolExecutor(thread_count)
    try:
        # No other reference to the futures is kept, so each result is freed once it has been consumed.
        for future in as_completed([pool.submit(function, item) for item in items]):
            yield future.result()
    finally:
        if cancel is not None:
            cancel()
        pool.shutdown(cancel_futures=True)


class RayExecutor:
    """A context manager that runs a job's tasks on Ray. The session opens on first use and closes on exit.

    Args:
        input_probes: For each input path, a file or directory whose existence shows that a node can access it.
        output_directory: The directory that the tasks write to, if any.
        log_path: The file for Ray's log messages; see `open_ray_session`.
    """

    def __init__(
        self,
        input_probes: Mapping[StoragePath, StoragePath],
        output_directory: StoragePath | None = None,
        log_path: StoragePath | None = None,
    ) -> None:
        self._input_probes = input_probes
        self._output_directory = output_directory
        self._log_path = log_path
        self._exit_stack = ExitStack()
        self._access: StorageAccess | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: Any) -> None:
        self._access = None
        self._exit_stack.__exit__(*exception_info)

    def start(self) -> StorageAccess:
        """Open the Ray session and check the nodes' storage access, once. Return the `StorageAccess` for tasks."""
        if self._access is None:
            self._exit_stack.enter_context(open_ray_session(self._log_path))
            shared_access = share_storage_access(self._input_probes, self._output_directory)
            self._access = self._exit_stack.enter_context(shared_access)
        return self._access

    def map_items[Item, Result](
        self,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        *,
        actor_count: int | None = None,
        num_cpus: float = 1,
        num_gpus: float = 0,
    ) -> Generator[Result]:
        """Yield `function(item)` for all `items`, with one Ray Data task for each item.

        Args:
            function: A picklable callable.
            items: Picklable arguments for `function`.
            actor_count: The maximum number of actors. With actors, `function` may keep state between items, and the
                results are in the order of `items`. With None or 0, tasks are stateless and their order is arbitrary.
            num_cpus: The CPUs to reserve for each task or actor.
            num_gpus: The GPUs, possibly a fraction, to reserve for each task or actor.

        Raises:
            UserError: If a task's worker dies on every attempt. A `UserError` or `OSError` from `function`
                is also raised unchanged, whereas Ray Data would wrap it and log a traceback.
        """
        access = self.start()
        import ray.cloudpickle
        import ray.data
        from ray.exceptions import OutOfMemoryError, RayActorError, WorkerCrashedError

        _configure_ray_data(preserve_order=bool(actor_count))
        rows = ray.data.from_items([{"item": pickle.dumps(item)} for item in items], override_num_blocks=len(items))
        function_ref = ray.put(ray.cloudpickle.dumps(function))
        options = _build_map_options(access, function_ref, actor_count)
        options["num_cpus"] = num_cpus
        if num_gpus:
            options["num_gpus"] = num_gpus
        try:
            for row in rows.map(**options).iter_rows():
                result = pickle.loads(row["result"])
                if isinstance(result, UserError | OSError):
                    raise result
                yield result
        except (WorkerCrashedError, RayActorError, OutOfMemoryError) as error:
            raise UserError(
                f"A worker died {MAX_TASK_RETRIES + 1} times on the same task, possibly out of memory: {error}"
            ) from None


def _configure_ray_data(*, preserve_order: bool) -> None:
    import ray.data
    from ray.data._internal.execution.backpressure_policy import ConcurrencyCapBackpressurePolicy

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    context.execution_options.preserve_order = preserve_order
    # Results are tiny. The other policies apply backpressure after a few unread results, which leaves CPUs idle.
    context.set_config("backpressure_policies.enabled", [ConcurrencyCapBackpressurePolicy])
    context.enable_dynamic_output_queue_size_backpressure = False


def _build_map_options(access: StorageAccess, function_ref: Any, actor_count: int | None) -> dict[str, Any]:
    """Return the keyword arguments of `ray.data.Dataset.map` that select either actors or stateless tasks."""
    import ray.data

    if actor_count:
        return {
            "fn": _RowMapper,
            "fn_constructor_args": (access, function_ref),
            "compute": ray.data.ActorPoolStrategy(max_size=actor_count),
            "max_task_retries": MAX_TASK_RETRIES,
        }

    def map_row(row: dict[str, bytes]) -> dict[str, bytes]:
        return _RowMapper(access, function_ref)(row)

    # The autoscaler starts a node for a pending task, so tasks are limited to the CPUs that they should use.
    max_concurrency = count_cpus_for_cpu_tasks() if is_autoscaling() else None
    return {"fn": map_row, "compute": ray.data.TaskPoolStrategy(max_concurrency), "max_retries": MAX_TASK_RETRIES}


class _RowMapper:
    """Runs in a worker: applies the pickled function in `function_ref` to the pickled item in each row."""

    def __init__(self, access: StorageAccess, function_ref: Any) -> None:
        self._access = access
        self._function_ref = function_ref
        self._function: Callable[[Any], Any] | None = None

    def __call__(self, row: dict[str, bytes]) -> dict[str, bytes]:
        try:
            if self._function is None:
                self._function = self._load_function()
            result = self._function(pickle.loads(row["item"]))
        except (UserError, OSError) as error:
            result = error
        return {"result": pickle.dumps(result)}

    def _load_function(self) -> Callable[[Any], Any]:
        import ray

        # Unpickling the function may import torch and open a dataset, so it comes last.
        set_gc_thresholds()
        self._access.activate()
        return pickle.loads(ray.get(self._function_ref))
