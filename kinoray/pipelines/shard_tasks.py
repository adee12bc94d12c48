"""Shard tasks, each of which writes one shard from one job per video, and their dispatch to Ray Data or threads."""

import functools
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from operator import attrgetter
from queue import SimpleQueue

from kinoray.cluster import resources
from kinoray.cluster.executor import RayExecutor, SmallJobPolicy, map_items_in_threads, should_use_ray
from kinoray.console import track_progress
from kinoray.data.descriptors import store_descriptors_from_frames, write_shard_descriptors
from kinoray.data.schema import SHARDS_DIRECTORY, ShardLocation, ShardMetadata, Stream
from kinoray.data.writer import ShardItem, ShardWriter, generate_shard_name, read_shard_metadata, write_shard_metadata
from kinoray.errors import UserError, require
from kinoray.storage import StoragePath
from kinoray.video.decoder_process import DecoderProcess
from kinoray.video.files import DecodeError

TARGET_SHARD_BYTES = 256e6
MAX_VIDEOS_PER_SHARD = 1000
TASKS_PER_WORKER = 8  # With small tasks the workers finish together, and a killed job loses little work.

# One process can write the output of this many decoders, whatever they decode.
MAX_LOCAL_CPUS = 4
# With more decoders, one process writes this much in about the time that Ray takes to start.
SMALL_JOB_BYTES = 2e9
# A higher CPU count may be that of a container's host, and only Ray detects the container's CPU limit.
MAX_LOCAL_CPUS_FOR_SMALL_JOB = 16
# One process computes this many descriptors from stored frames in a few times Ray's startup time.
MAX_LOCAL_DESCRIPTOR_COUNT = 5000

_PROGRESS_DESCRIPTIONS: dict[Stream, str] = {"rgb": "Decoding", "flow": "Adding flow", "gaze": "Adding gaze"}


@dataclass(frozen=True)
class VideoJob:
    """The images of one stream of one video."""

    cache_key: str  # Jobs with equal keys produce equal images.
    video_id: str
    generate_items: Callable[[], Iterator[ShardItem | None]]  # It runs in a decoder process, so it must pickle.
    estimated_bytes: float


@dataclass(frozen=True)
class ShardTask:
    """The jobs whose images go into the shard named `shard`."""

    dataset_directory: StoragePath
    shard: str
    jobs: Sequence[VideoJob]
    timeout_seconds: float  # of the decoder


@dataclass(frozen=True)
class ShardResult:
    """The outcome of a `ShardTask`."""

    metadata: ShardMetadata | None  # None if every job failed
    failures: dict[str, str]  # the reason, by cache key

    @property
    def job_count(self) -> int:
        """The number of jobs that finished, successfully or not."""
        return len(self.failures) + (len(self.metadata.entries) if self.metadata else 0)


@dataclass(frozen=True)
class ShardDispatcher:
    """Writes shards into `dataset_directory`. It starts the Ray session of `executor` only if it needs it."""

    executor: RayExecutor
    dataset_directory: StoragePath
    timeout_seconds: float  # of the decoders

    def run_jobs(self, stream: Stream, jobs: Sequence[VideoJob], use_gpu: bool) -> Iterator[ShardResult]:
        """Run the `jobs` of `stream`, on GPUs if `use_gpu` and there are any, and yield one result per shard."""
        cpu_count = os.process_cpu_count() or 1
        is_large_job = use_gpu or not _are_threads_faster(jobs, cpu_count)
        if should_use_ray(is_large_job=is_large_job, small_job_policy=SmallJobPolicy.ANY_RAY):
            results = self._run_on_ray(stream, jobs, use_gpu)
        else:
            results = self._run_in_threads(stream, jobs, cpu_count)

        yield from self._track_results(results, _PROGRESS_DESCRIPTIONS[stream], len(jobs), attrgetter("job_count"))

    def add_descriptors(self, locations_by_shard: Sequence[Sequence[ShardLocation]]) -> None:
        """Compute the descriptors of the videos at `locations_by_shard` from their stored frames, and store them."""
        video_count = sum(map(len, locations_by_shard))
        cpu_count = os.process_cpu_count() or 1
        store_descriptors = functools.partial(store_descriptors_from_frames, self.dataset_directory)
        if should_use_ray(is_large_job=video_count > MAX_LOCAL_DESCRIPTOR_COUNT):
            results = self.executor.map_items(store_descriptors, locations_by_shard)
        else:
            results = map_items_in_threads(store_descriptors, locations_by_shard, cpu_count)
        list(self._track_results(results, "Adding descriptors", video_count, count_videos=int))

    def _track_results[Result](
        self, results: Generator[Result], description: str, video_count: int, count_videos: Callable[[Result], int]
    ) -> Iterator[Result]:
        """Yield `results` while reporting progress. Each of them completes `count_videos` of `video_count` videos."""
        completed_count = 0
        with closing(results), track_progress(description, video_count, "videos") as update_progress:
            try:
                for result in results:
                    completed_count += count_videos(result)
                    update_progress(completed_count)
                    yield result
            except OSError as error:  # A full disk fails the command, not the videos.
                raise UserError(
                    f"Cannot write to {self.dataset_directory}: {error.strerror or error}. "
                    "Fix that, then run the same command to resume."
                ) from error

    def _run_on_ray(self, stream: Stream, jobs: Sequence[VideoJob], use_gpu: bool) -> Generator[ShardResult]:
        self.executor.start()
        cpu_count = resources.count_cpus_for_cpu_tasks()
        require(cpu_count, f"The cluster has no CPUs. {resources.AUTOSCALING_HINT}")
        # Ray starts a new process for each task that uses a GPU, so GPU work goes to actors instead.
        actor_count = min(len(jobs), resources.count_gpu_worker_slots()) if use_gpu else 0
        tasks = _plan_shard_tasks(self.dataset_directory, stream, jobs, self.timeout_seconds, actor_count or cpu_count)
        num_gpus = 1 / resources.WORKERS_PER_GPU if actor_count else 0
        return self.executor.map_items(build_shard, tasks, actor_count=actor_count, num_cpus=1, num_gpus=num_gpus)

    def _run_in_threads(self, stream: Stream, jobs: Sequence[VideoJob], thread_count: int) -> Generator[ShardResult]:
        tasks = _plan_shard_tasks(self.dataset_directory, stream, jobs, self.timeout_seconds, thread_count)
        decoders = [DecoderProcess() for _ in range(thread_count)]
        idle_decoders = SimpleQueue[DecoderProcess]()

        def run_task(task: ShardTask) -> ShardResult:
            decoder = idle_decoders.get()
            try:
                return build_shard(task, decoder)
            finally:
                idle_decoders.put(decoder)

        def cancel_decoders() -> None:
            for decoder in decoders:
                decoder.cancel()

        with ExitStack() as stack:
            for decoder in decoders:
                idle_decoders.put(stack.enter_context(decoder))
            yield from map_items_in_threads(run_task, tasks, thread_count, cancel=cancel_decoders)


def _are_threads_faster(jobs: Sequence[VideoJob], cpu_count: int) -> bool:
    is_small_job = sum_estimated_bytes(jobs) < SMALL_JOB_BYTES
    return cpu_count <= (MAX_LOCAL_CPUS_FOR_SMALL_JOB if is_small_job else MAX_LOCAL_CPUS)


def sum_estimated_bytes(jobs: Sequence[VideoJob]) -> float:
    """Return the estimated stored size of all `jobs`."""
    return sum(job.estimated_bytes for job in jobs)


def _plan_shard_tasks(
    dataset_directory: StoragePath, stream: Stream, jobs: Sequence[VideoJob], timeout_seconds: float, worker_count: int
) -> list[ShardTask]:
    """Divide the `jobs` of `stream` into tasks of similar size for `worker_count` workers, the largest first."""
    groups = _group_jobs(jobs, min_group_count=TASKS_PER_WORKER * worker_count)
    return [ShardTask(dataset_directory, generate_shard_name(stream), group, timeout_seconds) for group in groups]


def build_shard(task: ShardTask, decoder: DecoderProcess | None = None) -> ShardResult:
    """Run the jobs of `task` in `decoder`, by default this worker's, and write the shard and its metadata.

    It is idempotent: a task that is retried because its node died does not write a second shard.
    """
    if metadata := read_shard_metadata(task.dataset_directory, task.shard):
        failed_keys = [job.cache_key for job in task.jobs if job.cache_key not in metadata.entries]
        return ShardResult(metadata, dict.fromkeys(failed_keys, "its worker died before reporting the reason"))

    decoder = decoder or _get_worker_decoder()
    shard_path = task.dataset_directory / SHARDS_DIRECTORY / task.shard
    failures = {}
    with shard_path.write_atomically() as temporary_path:
        writer = ShardWriter(task.shard, temporary_path)
        for job in task.jobs:
            try:
                with closing(decoder.run(job.generate_items, task.timeout_seconds)) as items:
                    writer.add_video(job.cache_key, job.video_id, items)
            except DecodeError as error:
                failures[job.cache_key] = str(error)
        metadata = writer.finish()
    if not metadata.entries:
        shard_path.delete()
        return ShardResult(None, failures)
    if writer.descriptors:
        write_shard_descriptors(task.dataset_directory, task.shard, writer.descriptors)
    write_shard_metadata(task.dataset_directory, metadata)
    return ShardResult(metadata, failures)


@functools.cache
def _get_worker_decoder() -> DecoderProcess:
    """Return the decoder process that a Ray worker reuses across its tasks."""
    return DecoderProcess()


def _group_jobs(jobs: Sequence[VideoJob], min_group_count: int) -> list[list[VideoJob]]:
    """Split `jobs` into consecutive groups of about equal estimated size, and sort the groups largest first."""
    target_bytes = min(TARGET_SHARD_BYTES, sum_estimated_bytes(jobs) / min_group_count)
    groups: list[list[VideoJob]] = []
    group_bytes = 0.0
    for job in jobs:
        exceeds_target = group_bytes + job.estimated_bytes / 2 > target_bytes
        if not groups or exceeds_target or len(groups[-1]) == MAX_VIDEOS_PER_SHARD:
            groups.append([])
            group_bytes = 0.0
        groups[-1].append(job)
        group_bytes += job.estimated_bytes
    return sorted(groups, key=sum_estimated_bytes, reverse=True)
