"""Writing shards and their metadata, and publishing the index and manifest that make them a dataset."""

import hashlib
import math
import uuid
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any

import pyarrow as pa

from kinoray.data.schema import (
    HISTORY_DIRECTORY,
    IMAGES_PER_BATCH,
    INDEX_SCHEMA,
    MANIFEST_FILENAME,
    SHARD_FORMAT_VERSION,
    SHARD_SCHEMA,
    SHARDS_DIRECTORY,
    VERSIONS_DIRECTORY,
    GazeMetadata,
    IndexEntry,
    Manifest,
    ShardEntry,
    ShardLocation,
    ShardMetadata,
    Stream,
)
from kinoray.errors import check_format_version
from kinoray.hashing import DIGEST_LENGTH
from kinoray.storage import StoragePath
from kinoray.video.descriptors import VideoDescriptor
from kinoray.video.frame_config import EncodedImage, VideoMetadata

METADATA_READ_THREADS = 16

ShardItem = EncodedImage | VideoMetadata | GazeMetadata | VideoDescriptor


class ShardWriter:
    """Streams videos into the Arrow file `path`, which will become shard `name`. It buffers one record batch.

    Attributes:
        descriptors: The descriptor of each added video that had one, by `ShardLocation.first_batch`.
    """

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.path = path
        self.descriptors: dict[int, VideoDescriptor] = {}
        self._entries: dict[str, ShardEntry[Any]] = {}
        self._file = pa.OSFile(str(path), "wb")
        self._writer = pa.ipc.new_file(self._file, SHARD_SCHEMA)
        self._batch_count = 0

    def add_video(self, cache_key: str, video_id: str, items: Iterable[ShardItem]) -> None:
        """Write the images among `items` as video `video_id`, and record them and its metadata under `cache_key`.

        If iterating over `items` raises, the video gets no entry, and the rows already written stay unreferenced.
        """
        metadata = None
        descriptor = None

        def iterate_images() -> Iterator[EncodedImage]:
            nonlocal metadata, descriptor
            for item in items:
                if isinstance(item, EncodedImage):
                    yield item
                elif isinstance(item, VideoDescriptor):
                    descriptor = item
                else:
                    metadata = item

        start_position = self._file.tell()
        location = self._write_images(video_id, iterate_images())
        self._entries[cache_key] = ShardEntry(location, self._file.tell() - start_position, metadata)
        if descriptor:
            self.descriptors[location.first_batch] = descriptor

    def finish(self) -> ShardMetadata:
        """Close the file and return its metadata."""
        self._writer.close()
        self._file.close()
        with pa.memory_map(str(self.path)) as file:
            contents = file.read_buffer()
            reader = pa.ipc.open_file(contents)
            entries = {
                cache_key: replace(entry, location=_add_buffer_positions(entry.location, reader, contents.address))
                for cache_key, entry in self._entries.items()
            }
            return ShardMetadata(self.name, contents.size, hashlib.sha256(contents).hexdigest(), entries)

    def _write_images(self, video_id: str, images: Iterable[EncodedImage]) -> ShardLocation:
        """Return the location of `images`, without the buffer positions, which `finish` adds."""
        first_batch = self._batch_count
        image_count = 0
        checksum = hashlib.sha256()
        for batch in batched(images, IMAGES_PER_BATCH):
            columns = {
                "video": [video_id] * len(batch),
                "kind": [image.kind for image in batch],
                "frame": [image.frame for image in batch],
                "data": [image.data for image in batch],
            }
            self._writer.write_batch(pa.record_batch(columns, SHARD_SCHEMA))
            for image in batch:
                checksum.update(image.data)
            self._batch_count += 1
            image_count += len(batch)
        return ShardLocation(
            shard=self.name,
            first_batch=first_batch,
            image_count=image_count,
            checksum=checksum.hexdigest()[:DIGEST_LENGTH],
            offsets_positions=[],
            data_positions=[],
        )


def _add_buffer_positions(
    location: ShardLocation, reader: pa.ipc.RecordBatchFileReader, base_address: int
) -> ShardLocation:
    """Reading a memory-mapped file copies nothing, so a buffer's address less `base_address` is its file position."""
    offsets_positions = []
    data_positions = []
    batch_count = math.ceil(location.image_count / IMAGES_PER_BATCH)
    for batch_index in range(location.first_batch, location.first_batch + batch_count):
        _, offsets, data = reader.get_batch(batch_index)["data"].buffers()
        offsets_positions.append(offsets.address - base_address)
        data_positions.append(data.address - base_address)
    return replace(location, offsets_positions=offsets_positions, data_positions=data_positions)


def generate_shard_name(stream: Stream) -> str:
    """Return a unique file name for a shard of `stream`."""
    return f"{stream}-{uuid.uuid4().hex[:DIGEST_LENGTH]}.arrow"


def write_shard_metadata(dataset_directory: StoragePath, metadata: ShardMetadata) -> None:
    """Write `metadata` beside its shard in `dataset_directory`, which marks the shard as complete."""
    (dataset_directory / SHARDS_DIRECTORY / _get_metadata_filename(metadata.shard)).write_json(metadata.to_json())


def read_shard_metadata(dataset_directory: StoragePath, shard: str) -> ShardMetadata | None:
    """Return the metadata of `shard` in `dataset_directory`, or None if that shard is not complete."""
    path = dataset_directory / SHARDS_DIRECTORY / _get_metadata_filename(shard)
    return ShardMetadata.from_json(path.read_json()) if path.is_file() else None


def read_all_shard_metadata(dataset_directory: StoragePath) -> Iterator[ShardMetadata]:
    """Yield the metadata of every shard in `dataset_directory` that exists and has its recorded size."""
    directory = dataset_directory / SHARDS_DIRECTORY
    if not directory.is_directory():
        return
    file_sizes = {file.path: file.size_bytes for file in directory.walk()}
    filenames = [_get_metadata_filename(name) for name in file_sizes if name.endswith(".arrow")]
    paths = [directory / filename for filename in filenames if filename in file_sizes]
    with ThreadPoolExecutor(METADATA_READ_THREADS) as pool:
        for fields in pool.map(StoragePath.read_json, paths):
            check_format_version(fields["format_version"], SHARD_FORMAT_VERSION, dataset_directory)
            metadata = ShardMetadata.from_json(fields)
            if file_sizes[metadata.shard] == metadata.size_bytes:
                yield metadata


def publish_dataset(
    directory: StoragePath, manifest: Manifest, entries: Sequence[IndexEntry], history: pa.Table | None = None
) -> None:
    """Write `manifest`, the index of `entries` and the split `history` to `directory`, as the latest version.

    The top-level manifest is written last. Until then, readers see the previous version, or no dataset.
    """
    if history is not None:
        write_table(directory / HISTORY_DIRECTORY / f"{manifest.digest}.arrow", history)
    index = pa.Table.from_pylist([entry.to_json() for entry in entries], INDEX_SCHEMA)
    write_table(directory / VERSIONS_DIRECTORY / f"{manifest.digest}.arrow", index)
    (directory / VERSIONS_DIRECTORY / f"{manifest.digest}.json").write_json(manifest.to_json())
    (directory / MANIFEST_FILENAME).write_json(manifest.to_json())


def write_table(path: StoragePath, table: pa.Table) -> None:
    """Write `table` to `path` atomically, as an Arrow IPC file."""
    with path.write_atomically() as temporary_path, pa.ipc.new_file(str(temporary_path), table.schema) as writer:
        writer.write_table(table)


def _get_metadata_filename(shard: str) -> str:
    return shard.removesuffix(".arrow") + ".json"
