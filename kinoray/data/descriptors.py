"""Stores and reads the scene descriptors and content fingerprints of a dataset's videos.

Each RGB shard has an Arrow file of the same name in `DESCRIPTORS_DIRECTORY`. It is a cache: where it is missing,
as in a dataset from kinoray 0.2.0, the descriptors are computed from the stored frames.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kinoray.data.byte_ranges import ByteRangeReader
from kinoray.data.dataset import Dataset, read_shard_images
from kinoray.data.sampling import Indices
from kinoray.data.schema import SHARDS_DIRECTORY, ShardLocation
from kinoray.data.writer import METADATA_READ_THREADS, read_shard_metadata, write_table
from kinoray.storage import StoragePath
from kinoray.video.descriptors import (
    FINGERPRINT_BYTES,
    FINGERPRINT_VERSION,
    SCENE_SHAPE,
    THUMBNAIL_SIDE,
    VideoDescriptor,
    compute_descriptor,
    select_samples,
)
from kinoray.video.frame_config import VideoMetadata
from kinoray.video.jpeg import decode_jpeg, get_reduction_factor

__all__ = [
    "FINGERPRINT_BYTES",
    "FINGERPRINT_VERSION",
    "VideoDescriptors",
    "list_described_shards",
    "read_descriptors",
    "read_fingerprints",
    "store_descriptors_from_frames",
    "write_shard_descriptors",
]

DESCRIPTORS_DIRECTORY = f"descriptors/v{FINGERPRINT_VERSION}"

# One row per video. Within a shard, `ShardLocation.first_batch` identifies a video.
_SCHEMA = pa.schema(
    [
        ("first_batch", pa.int32()),
        ("scene", pa.binary(SCENE_SHAPE[0] * SCENE_SHAPE[1])),
        ("fingerprint", pa.binary(FINGERPRINT_BYTES)),
    ],
    metadata={"format_version": str(FINGERPRINT_VERSION)},
)


@dataclass(frozen=True)
class VideoDescriptors:
    """The fields of `VideoDescriptor` for many videos. The first axis of both arrays is the video."""

    scenes: NDArray[np.int8]
    fingerprints: NDArray[np.uint8]

    @classmethod
    def from_videos(cls, descriptors: Sequence[VideoDescriptor]) -> Self:
        """Return the stacked `descriptors`."""
        scenes = np.array([descriptor.scene for descriptor in descriptors], np.int8)
        fingerprints = np.array([descriptor.fingerprint for descriptor in descriptors], np.uint8)
        return cls(scenes.reshape(-1, *SCENE_SHAPE), fingerprints.reshape(-1, FINGERPRINT_BYTES))


def read_descriptors(dataset_directory: StoragePath, rgb_locations: Sequence[ShardLocation]) -> VideoDescriptors:
    """Return the descriptors of the videos at `rgb_locations` in `dataset_directory`, which may be read-only."""
    scenes = np.zeros((len(rgb_locations), *SCENE_SHAPE), np.int8)
    fingerprints = np.zeros((len(rgb_locations), FINGERPRINT_BYTES), np.uint8)
    rows_by_shard = defaultdict(list)
    for row, location in enumerate(rgb_locations):
        rows_by_shard[location.shard].append(row)

    def read_shard(shard: str) -> None:
        rows = rows_by_shard[shard]
        descriptors = _read_shard_descriptors(dataset_directory, shard)
        missing = [rgb_locations[row] for row in rows if rgb_locations[row].first_batch not in descriptors]
        if missing:
            descriptors |= _describe_stored_videos(dataset_directory, shard, missing)
        for row in rows:
            descriptor = descriptors[rgb_locations[row].first_batch]
            scenes[row] = descriptor.scene
            fingerprints[row] = descriptor.fingerprint

    thread_count = os.cpu_count() if dataset_directory.is_local else METADATA_READ_THREADS
    with ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(read_shard, rows_by_shard))
    return VideoDescriptors(scenes, fingerprints)


def read_fingerprints(dataset: Dataset, video_indices: Indices | Sequence[int]) -> NDArray[np.uint8]:
    """Return the fingerprints of the videos at `video_indices` in `dataset`, of shape (videos, FINGERPRINT_BYTES)."""
    locations = dataset.index["rgb"].take(np.asarray(video_indices, np.int64)).to_pylist()
    return read_descriptors(dataset.directory, [ShardLocation.from_json(fields) for fields in locations]).fingerprints


def write_shard_descriptors(
    dataset_directory: StoragePath, shard: str, descriptors: Mapping[int, VideoDescriptor]
) -> None:
    """Store the `descriptors` of the videos in `shard`, whose keys are their `ShardLocation.first_batch`."""
    columns = {
        "first_batch": list(descriptors),
        "scene": [descriptor.scene.tobytes() for descriptor in descriptors.values()],
        "fingerprint": [descriptor.fingerprint.tobytes() for descriptor in descriptors.values()],
    }
    write_table(dataset_directory / DESCRIPTORS_DIRECTORY / shard, pa.table(columns, _SCHEMA))


def list_described_shards(dataset_directory: StoragePath) -> set[str]:
    """Return the names of the shards in `dataset_directory` whose descriptors are stored."""
    return set((dataset_directory / DESCRIPTORS_DIRECTORY).list_names())


def store_descriptors_from_frames(dataset_directory: StoragePath, locations: Sequence[ShardLocation]) -> int:
    """Compute and store the descriptors of the videos at `locations`, which are in one shard. Return their count."""
    shard = locations[0].shard
    write_shard_descriptors(dataset_directory, shard, _describe_stored_videos(dataset_directory, shard, locations))
    return len(locations)


def _read_shard_descriptors(dataset_directory: StoragePath, shard: str) -> dict[int, VideoDescriptor]:
    """Return the stored descriptors of `shard` by `first_batch`. A missing or corrupt file has none."""
    try:
        table = pa.ipc.open_file((dataset_directory / DESCRIPTORS_DIRECTORY / shard).read_bytes()).read_all()
    except (FileNotFoundError, pa.ArrowInvalid):
        return {}
    return {
        row["first_batch"]: VideoDescriptor(
            scene=np.frombuffer(row["scene"], np.int8).reshape(SCENE_SHAPE),
            fingerprint=np.frombuffer(row["fingerprint"], np.uint8),
        )
        for row in table.to_pylist()
    }


def _describe_stored_videos(
    dataset_directory: StoragePath, shard: str, locations: Iterable[ShardLocation]
) -> dict[int, VideoDescriptor]:
    """Compute the descriptors of the videos at `locations` in `shard` from their JPEGs, by `first_batch`."""
    shard_metadata = read_shard_metadata(dataset_directory, shard)
    entries = shard_metadata.entries.values() if shard_metadata else []
    video_metadata = {entry.location.first_batch: entry.metadata for entry in entries}
    reader = ByteRangeReader(dataset_directory / SHARDS_DIRECTORY)
    return {
        location.first_batch: _describe_stored_video(reader, location, video_metadata.get(location.first_batch))
        for location in locations
    }


def _describe_stored_video(
    reader: ByteRangeReader, location: ShardLocation, metadata: VideoMetadata | None
) -> VideoDescriptor:
    frame_count = metadata.frame_count if metadata else location.image_count
    has_all_frames = frame_count == location.image_count
    frame_indices = range(frame_count) if has_all_frames else _read_frame_indices(reader.directory, location)
    rows = select_samples(frame_indices, frame_count)
    unique_rows = sorted(set(rows))
    reduction_factor = get_reduction_factor(min(metadata.width, metadata.height) / THUMBNAIL_SIDE) if metadata else 1
    thumbnails = {}
    for row, jpeg in zip(unique_rows, read_shard_images(reader, location, unique_rows), strict=True):
        thumbnails[row] = decode_jpeg(jpeg, video_id=location.shard, reduction_factor=reduction_factor, is_color=False)
    return compute_descriptor([thumbnails[row] for row in rows])


def _read_frame_indices(shards_directory: StoragePath, location: ShardLocation) -> list[int]:
    """Return the `frame` column of the rows at `location`."""
    batch_indices = range(location.first_batch, location.first_batch + len(location.data_positions))
    with (shards_directory / location.shard).open_random_access() as file:
        shard = pa.ipc.open_file(file)
        return [index for batch_index in batch_indices for index in shard.get_batch(batch_index)["frame"].to_pylist()]
