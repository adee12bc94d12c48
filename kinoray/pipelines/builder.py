"""Bringing a dataset's shards up to date with a list of videos.

Each stream of each video has a cache key, and only the keys that no shard holds yet are built. The inputs of the
keys are part of the dataset format: changing them makes `preprocess` decode every existing dataset again.
"""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from kinoray.annotations.gaze import GazeAnnotation
from kinoray.annotations.listing import VideoListing, VideoRecord
from kinoray.cluster.executor import RayExecutor
from kinoray.console import format_size, print_info
from kinoray.data.descriptors import list_described_shards
from kinoray.data.sampling import select_stored_frames
from kinoray.data.schema import SHARDS_DIRECTORY, GazeMetadata, ShardEntry, ShardMetadata, Stream
from kinoray.data.writer import read_all_shard_metadata
from kinoray.errors import pluralize, require
from kinoray.hashing import compute_digest
from kinoray.pipelines.config import StorageConfig
from kinoray.pipelines.derived_streams import align_gaze, compute_flow_from_shard
from kinoray.pipelines.shard_tasks import ShardDispatcher, VideoJob, sum_estimated_bytes
from kinoray.storage import StoragePath
from kinoray.video.decoder_process import DecoderProcess
from kinoray.video.files import DecodeError
from kinoray.video.frame_config import VideoMetadata
from kinoray.video.frames import FrameSelector, decode_and_describe_frames, estimate_stored_bytes
from kinoray.video.image_sequence import read_precomputed_flow

# Size estimates, which balance the shard tasks and are checked against the free disk space.
SIZE_SAMPLE_COUNT = 8
SIZE_SAMPLE_TIMEOUT_SECONDS = 10
FLOW_TO_RGB_SIZE_RATIO = 0.6
GAZE_BYTES_PER_FRAME = 15_000


@dataclass(frozen=True)
class BuildResult:
    """The shard entries of each stream and the reasons for failures, all by video id."""

    rgb: dict[str, ShardEntry[VideoMetadata]]
    flow: dict[str, ShardEntry[None]]
    gaze: dict[str, ShardEntry[GazeMetadata]]
    failures: dict[str, str]
    shards: dict[str, ShardMetadata]  # every complete shard, by file name


def build_shards(
    listing: VideoListing, directory: StoragePath, storage_config: StorageConfig, timeout_seconds: float
) -> BuildResult:
    """Store the videos of `listing` in the dataset `directory`, reusing the shards that it already has.

    A video fails, without stopping the others, if its decoder produces no output for `timeout_seconds`.
    """
    # Each node checks that it can see the source directory by looking for one of its videos.
    probe = next((record.source.path for record in listing.records if record.source.path.exists()), None)
    input_probes = {listing.source: probe} if probe else {}
    with RayExecutor(input_probes, output_directory=directory, log_path=directory / "ray.log") as executor:
        dispatcher = ShardDispatcher(executor, directory, timeout_seconds)
        return _ShardBuilder(dispatcher, storage_config).build_streams(listing.records)


class _ShardBuilder:
    def __init__(self, dispatcher: ShardDispatcher, storage_config: StorageConfig) -> None:
        self._dispatcher = dispatcher
        self._directory = dispatcher.dataset_directory
        self._storage_config = storage_config
        self._frame_config = storage_config.frame_config
        self._shards: dict[str, ShardMetadata] = {}
        self._entries: dict[str, ShardEntry[Any]] = {}  # by cache key
        self._failures: dict[str, str] = {}  # by video id
        for metadata in read_all_shard_metadata(self._directory):
            self._add_shard(metadata)

    def build_streams(self, records: Sequence[VideoRecord]) -> BuildResult:
        """Build RGB first: flow is computed from the stored frames, and gaze skips the videos that failed."""
        rgb = self._build_stream("rgb", self._create_rgb_jobs(records))
        self._add_missing_descriptors(rgb.values())
        flow = {}
        if self._frame_config.flow != "none":
            flow_jobs = [self._create_flow_job(record, rgb[record.id]) for record in records if record.id in rgb]
            flow = self._build_stream("flow", flow_jobs)
        gaze_jobs = [
            self._create_gaze_job(record, record.gaze, rgb[record.id])
            for record in records
            if record.gaze and record.id not in self._failures
        ]
        gaze = self._build_stream("gaze", gaze_jobs)
        return BuildResult(rgb=rgb, flow=flow, gaze=gaze, failures=self._failures, shards=self._shards)

    def _add_shard(self, metadata: ShardMetadata) -> None:
        self._shards[metadata.shard] = metadata
        self._entries |= metadata.entries

    def _build_stream(self, stream: Stream, jobs: list[VideoJob]) -> dict[str, ShardEntry[Any]]:
        """Run those of `jobs` that are not cached, record the failures, and return the other entries by video id."""
        pending_jobs = list({job.cache_key: job for job in jobs if job.cache_key not in self._entries}.values())
        failure_reasons: dict[str, str] = {}
        if pending_jobs:
            _print_plan(stream, pending_jobs, cached_count=len(jobs) - len(pending_jobs))
            self._check_disk_space(stream, pending_jobs)
            use_gpu = stream == "flow" and self._frame_config.flow == "tvl1"
            for result in self._dispatcher.run_jobs(stream, pending_jobs, use_gpu):
                failure_reasons |= result.failures
                if result.metadata:
                    self._add_shard(result.metadata)

        entries = {}
        for job in jobs:
            if job.cache_key in self._entries:
                entries[job.video_id] = self._entries[job.cache_key]
            else:
                self._failures[job.video_id] = failure_reasons[job.cache_key]
        return entries

    def _add_missing_descriptors(self, rgb_entries: Iterable[ShardEntry[VideoMetadata]]) -> None:
        """Store the descriptors of those shards of `rgb_entries` that have none, such as the shards of 0.2.0."""
        shards = {entry.location.shard for entry in rgb_entries} - list_described_shards(self._directory)
        if shards:
            self._dispatcher.add_descriptors(
                [[entry.location for entry in self._shards[shard].entries.values()] for shard in sorted(shards)]
            )

    def _check_disk_space(self, stream: Stream, jobs: Sequence[VideoJob]) -> None:
        required_bytes = sum_estimated_bytes(jobs)
        if stream == "rgb" and self._frame_config.flow != "none":
            required_bytes *= 1 + FLOW_TO_RGB_SIZE_RATIO
        free_bytes = self._directory.get_free_bytes()
        require(
            required_bytes < free_bytes,
            f"Not enough disk space for {self._directory}: about {format_size(required_bytes)} required, "
            f"{format_size(free_bytes)} free. Free up space, or store less with --sampling sparse, --fps or "
            "--short-side.",
        )

    def _create_rgb_jobs(self, records: Sequence[VideoRecord]) -> list[VideoJob]:
        select_frames = _create_frame_selector(self._storage_config)
        cache_keys = {record.id: _compute_rgb_cache_key(record, self._storage_config) for record in records}
        weights = _get_size_weights(records, has_all_frames=select_frames is None)
        pending_records = [record for record in records if cache_keys[record.id] not in self._entries]
        bytes_per_weight = self._measure_bytes_per_weight(pending_records, weights, select_frames)
        return [
            VideoJob(
                cache_key=cache_keys[record.id],
                video_id=record.id,
                generate_items=partial(decode_and_describe_frames, record.source, self._frame_config, select_frames),
                estimated_bytes=bytes_per_weight * weights[record.id],
            )
            for record in records
        ]

    def _measure_bytes_per_weight(
        self, records: Sequence[VideoRecord], weights: dict[str, float], select_frames: FrameSelector | None
    ) -> float:
        """Decode the first frames of a few `records`, to find the ratio of stored size to `weights`."""
        timeout_seconds = min(self._dispatcher.timeout_seconds, SIZE_SAMPLE_TIMEOUT_SECONDS)
        ratios = []
        with DecoderProcess() as decoder:
            for record in records[:: len(records) // SIZE_SAMPLE_COUNT + 1]:
                estimate_size = partial(estimate_stored_bytes, record.source, self._frame_config, select_frames)
                with suppress(DecodeError):  # The video's job will report it.
                    ratios.append(sum(decoder.run(estimate_size, timeout_seconds)) / weights[record.id])
        return statistics.median_low(ratios or [1])  # The header of a truncated file would skew a mean.

    def _create_flow_job(self, record: VideoRecord, rgb: ShardEntry[VideoMetadata]) -> VideoJob:
        config = self._frame_config
        source_fingerprint: str | bool = False  # Computed flow depends only on the stored frames.
        if config.flow == "given":
            source_fingerprint = record.entry.fingerprint
            generate = partial(read_precomputed_flow, record.source, rgb.metadata.width, rgb.metadata.height, config)
        else:
            generate = partial(compute_flow_from_shard, self._directory / SHARDS_DIRECTORY, rgb.location, config)
        cache_key = compute_digest(
            record.id, rgb.location.checksum, config.flow, config.jpeg_quality, source_fingerprint
        )
        return VideoJob(cache_key, record.id, generate, FLOW_TO_RGB_SIZE_RATIO * rgb.size_bytes)

    def _create_gaze_job(self, record: VideoRecord, gaze: GazeAnnotation, rgb: ShardEntry[VideoMetadata]) -> VideoJob:
        config = self._frame_config
        cache_key = compute_digest("gaze", record.id, record.entry.fingerprint, gaze.fingerprint, config.fps)
        generate = partial(align_gaze, record.source, gaze, config)
        return VideoJob(cache_key, record.id, generate, GAZE_BYTES_PER_FRAME * rgb.metadata.frame_count)


def _compute_rgb_cache_key(record: VideoRecord, storage_config: StorageConfig) -> str:
    config = storage_config.frame_config
    options = (config.short_side, config.fps, config.jpeg_quality, storage_config.sampling, storage_config.num_segments)
    span = record.source.span.to_json() if record.source.span else None
    return compute_digest(record.id, record.entry.fingerprint, span, options)


def _create_frame_selector(storage_config: StorageConfig) -> FrameSelector | None:
    if storage_config.sampling == "all":
        return None
    return partial(select_stored_frames, storage_config.sampling, segment_count=storage_config.num_segments or 1)


def _get_size_weights(records: Sequence[VideoRecord], has_all_frames: bool) -> dict[str, float]:
    """Return, by video id, a number that is roughly proportional to the stored size.

    If all frames are stored, that is the size of the source file, divided among the time spans that are cut from it.
    """
    if not has_all_frames:
        return {record.id: 1.0 for record in records}
    span_counts = Counter(record.entry.path for record in records)
    return {record.id: max(1, record.entry.size_bytes) / span_counts[record.entry.path] for record in records}


def _print_plan(stream: Stream, jobs: Sequence[VideoJob], cached_count: int) -> None:
    action = "Decoding" if stream == "rgb" else f"Adding {stream} to"
    cached = f" ({cached_count:,} more already stored)" if cached_count else ""
    print_info(f"{action} {pluralize(len(jobs), 'video')}{cached}: about {format_size(sum_estimated_bytes(jobs))}.")
