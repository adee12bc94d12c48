"""Running a data-parallel evaluation, in this process or on Ray Train workers."""

from collections.abc import Callable

import torch

from kinoray.cluster.executor import SmallJobPolicy, should_use_ray
from kinoray.cluster.resources import allocate_workers
from kinoray.cluster.session import open_ray_session, share_storage_access
from kinoray.config.train import Precision
from kinoray.console import track_progress
from kinoray.data.dataset import Dataset
from kinoray.device import WorkerContext
from kinoray.errors import require
from kinoray.training.events import Event, EventCallback, Progress


def run_distributed[Result](
    function: Callable[[WorkerContext, EventCallback], Result],
    *,
    dataset: Dataset,
    total: int,
    unit: str,
    num_workers: int | None,
    precision: Precision,
) -> Result:
    """Call `function(worker, report)` on every worker, and return its result on rank 0.

    A single worker runs in this process, without Ray, unless a cluster is running.

    Args:
        function: The picklable worker function. It reports `Progress` events that count up to `total`.
        dataset: The dataset that `function` reads, which every node must be able to see.
        total: The amount of work, for the progress bar.
        unit: What `total` counts, such as "videos".
        num_workers: The number of workers, by default one per GPU.
        precision: The compute precision.
    """
    require(num_workers is None or num_workers >= 1, f"--num-workers must be at least 1, not {num_workers}.")
    has_several_workers = (num_workers or torch.cuda.device_count()) > 1
    with track_progress("Evaluating", total, unit) as update_progress:

        def report(event: Event) -> None:
            if isinstance(event, Progress):
                update_progress(min(total, event.completed))

        if not should_use_ray(is_large_job=has_several_workers, small_job_policy=SmallJobPolicy.CLUSTER):
            return function(WorkerContext.initialize(precision), report)

        with open_ray_session(), share_storage_access({dataset.directory: dataset.get_version_path()}) as access:
            from kinoray.training.launcher import DistributedJob

            with DistributedJob(function, allocate_workers(num_workers), access, precision) as job:
                for event in job:
                    report(event)
            return job.result
