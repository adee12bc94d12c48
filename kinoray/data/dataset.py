"""Opening a dataset, with random access to any image of any video."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinoray.console import format_command
from kinoray.data.byte_ranges import ByteRangeReader, DiskCache
from kinoray.data.sampling import Indices, select_stored_frames
from kinoray.data.schema import (
    FORMAT_VERSION,
    IMAGES_PER_BATCH,
    MANIFEST_FILENAME,
    SHARDS_DIRECTORY,
    VERSIONS_DIRECTORY,
    IndexEntry,
    Manifest,
    ShardLocation,
    SplitOptions,
    Stream,
)
from kinoray.errors import UserError, check_format_version, format_option_name, pluralize, require
from kinoray.locking import OutputKind, is_output_directory
from kinoray.storage import StoragePath
from kinoray.video.frame_config import FrameConfig

_OFFSET_BYTES = 8  # Arrow's large_binary type has int64 offsets


class GazeFrameCounts(NamedTuple):
    """The numbers of frames with and without fixations, in the videos that have gaze."""

    with_fixations: int
    without_fixations: int


class Dataset:
    """One version of a preprocessed dataset, as a sequence of `StoredVideo`. Thread-safe.

    Args:
        directory: The `--out` directory of `kinoray preprocess`.
        digest: The version to open. The default is the latest.
        cache_gb: Size of the local disk cache for a dataset in object storage. 0 disables the cache.
    """

    def __init__(
        self, directory: StoragePath | str | os.PathLike[str], digest: str | None = None, cache_gb: float = 0
    ) -> None:
        self.directory = directory if isinstance(directory, StoragePath) else StoragePath.parse(directory)
        self.manifest = read_manifest(self.directory, digest)
        self.index: pa.Table = self._read_index()
        self._cache_gb = cache_gb
        cache = DiskCache.open_default(cache_gb) if cache_gb and not self.directory.is_local else None
        self._reader = ByteRangeReader(self.directory / SHARDS_DIRECTORY, cache)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle by reference, so that a worker opens the same version even if a newer one has been published."""
        return Dataset, (self.directory, self.manifest.digest, self._cache_gb)

    def __len__(self) -> int:
        return self.index.num_rows

    def __iter__(self) -> Iterator[StoredVideo]:
        return (self[video_index] for video_index in range(len(self)))

    def __getitem__(self, video_index: int) -> StoredVideo:
        if not 0 <= video_index < len(self):
            raise IndexError(f"Video index {video_index} is out of range for a dataset of {len(self)} videos.")
        (row,) = self.index.slice(video_index, 1).to_pylist()
        return StoredVideo(self, IndexEntry.from_json(row))

    def get_split_indices(self, split: str, fold: int = 1) -> Indices:
        """Return the indices of the videos that `fold`, counted from 1, assigns to `split`."""
        self.check_fold(fold)
        splits = pc.list_element(self.index["splits"], fold - 1)
        return np.flatnonzero(pc.equal(splits, split).to_numpy())

    def get_gaze_indices(self, split: str, fold: int = 1) -> Indices:
        """Return the indices of the videos that have gaze and that `fold` assigns to `split`."""
        return np.intersect1d(self.get_split_indices(split, fold), np.flatnonzero(self.index["gaze"].is_valid()))

    def get_group_ids(self) -> Indices | None:
        """Return each video's group, or None for a version in format 1, which has no groups.

        Videos are in one group if a chain of ties connects them: a common `group` value, source file, recording id
        or scene, or being copies of each other.
        """
        return self._get_id_column("group")

    def get_resampling_group_ids(self) -> Indices | None:
        """Return the groups of `get_group_ids`, without the scene ties of the classes that have too few scenes."""
        return self._get_id_column("split_group")

    def get_duplicate_sets(self) -> list[list[str]]:
        """Return the ids of the copies of each video that has any. Format 1 identifies only exact copies."""
        if "duplicate_set" in self.index.column_names:
            keys = self.index["duplicate_set"]
        else:
            keys = pc.struct_field(self.index["rgb"], "checksum")
        ids_by_key = defaultdict(list)
        for key, video_id in zip(keys.to_pylist(), self.index["id"].to_pylist(), strict=True):
            if key is not None:
                ids_by_key[key].append(video_id)
        return [video_ids for video_ids in ids_by_key.values() if len(video_ids) > 1]

    def count_gaze_frames(self) -> GazeFrameCounts:
        """Count the frames with and without fixations, in the videos that have gaze."""
        fixation_runs = pc.list_flatten(self.index["gazed"]).to_numpy().reshape(-1, 2)
        fixated_count = int(np.diff(fixation_runs).sum())
        frame_counts = self.index["frames"].filter(self.index["gaze"].is_valid())
        return GazeFrameCounts(fixated_count, int(frame_counts.to_numpy().sum()) - fixated_count)

    def get_version_path(self, digest: str | None = None) -> StoragePath:
        """Return the path of the manifest of version `digest`, by default this version."""
        return self.directory / VERSIONS_DIRECTORY / f"{digest or self.manifest.digest}.json"

    def is_shard_intact(self, shard: str) -> bool:
        """Return whether the file named `shard` exists and matches the checksum in the manifest."""
        path = self.directory / SHARDS_DIRECTORY / shard
        return path.is_file() and path.compute_sha256() == self.manifest.shards[shard].sha256

    def check_fold(self, fold: int) -> None:
        """Raise `UserError` unless the dataset has `fold`, counted from 1."""
        fold_count = self.manifest.fold_count
        require(
            1 <= fold <= fold_count,
            f"--fold {fold} is out of range: {self.directory} has {pluralize(fold_count, 'fold')}.",
        )

    def check_all_frames(self, requirement: str, *preprocess_arguments: object) -> None:
        """Raise `UserError` unless every frame is stored.

        The message names `requirement`, such as "every frame", and gives the command that builds a complete
        dataset, with `preprocess_arguments` appended.
        """
        manifest = self.manifest
        if manifest.has_all_frames:
            return
        command = self.format_preprocess_command(f"{self.directory}-all", "--sampling", "all", *preprocess_arguments)
        raise UserError(
            f"{self.directory} stores only the RGB frames for {manifest.sampling} sampling with "
            f"{manifest.num_segments} segments, but the model needs {requirement}. "
            f"Create a dataset with all frames:\n  {command}"
        )

    def check_flow(self, method: str = "none") -> None:
        """Raise `UserError` unless optical flow is stored. The message suggests `method`, or DIS for "none"."""
        if self.manifest.frame_config.flow == "none":
            command = self.format_preprocess_command(self.directory, *get_flow_arguments(method))
            raise UserError(f"{self.directory} has no optical flow. Add it with:\n  {command}")

    def format_preprocess_command(self, output_directory: StoragePath | str, *arguments: object) -> str:
        """Return the command that preprocesses this dataset's source into `output_directory`, plus `arguments`."""
        options: dict[str, object] = {}
        for name, value in self.manifest.annotation_options.items():
            options[name] = StoragePath(value) if name in ("labels", "classes") else value
        if output_directory != self.directory:  # An existing dataset supplies its frame and split options itself.
            defaults = asdict(FrameConfig()) | asdict(SplitOptions())
            stored_options = asdict(self.manifest.frame_config) | asdict(self.manifest.split_options)
            options |= {name: value for name, value in stored_options.items() if value != defaults[name]}
        option_arguments = [word for name, value in options.items() for word in (format_option_name(name), value)]
        source = StoragePath(self.manifest.source)
        return format_command("preprocess", source, "--out", output_directory, *option_arguments, *arguments)

    def _get_id_column(self, name: str) -> Indices | None:
        if name not in self.index.column_names or self.index[name].null_count:
            return None
        return np.asarray(self.index[name].to_numpy(), np.int64)

    def _read_index(self) -> pa.Table:
        path = self.directory / VERSIONS_DIRECTORY / f"{self.manifest.digest}.arrow"
        try:
            with path.open_random_access() as file:
                return pa.ipc.open_file(file.read_buffer()).read_all()
        except (FileNotFoundError, pa.ArrowInvalid) as error:
            raise UserError(
                f"The index of {self.directory} is missing or corrupt. Run `kinoray preprocess` again to rebuild it."
            ) from error


@dataclass(frozen=True)
class StoredVideo:
    """A video in a dataset. It implements `VideoReader`."""

    dataset: Dataset
    entry: IndexEntry

    @property
    def id(self) -> str:
        """The video's path relative to the source directory, with its time span if it has one."""
        return self.entry.id

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the stored frames."""
        return self.entry.width, self.entry.height

    @property
    def stored_frame_indices(self) -> Sequence[int]:
        """The sorted indices of the frames that can be read."""
        manifest = self.dataset.manifest
        if manifest.sampling == "all" or not manifest.num_segments:
            return range(self.entry.frame_count)
        return select_stored_frames(manifest.sampling, self.entry.frame_count, manifest.num_segments)

    def get_length(self, stream: Stream) -> int:
        """Return the number of frames, or the number of flow fields if `stream` is "flow"."""
        if stream == "flow" and self.entry.flow:
            return self.entry.flow.image_count // 2
        return self.entry.frame_count

    def read_images(self, stream: Stream, indices: Sequence[int]) -> list[memoryview]:
        """Return the encoded images of `stream` at `indices`.

        RGB has one image per frame. The other streams have two, at 2i and 2i + 1: the x and y components of flow
        field i, or the fixations and saliency map of frame i.
        """
        rows = indices
        if not self.dataset.manifest.has_all_frames:
            row_by_frame = {frame_index: row for row, frame_index in enumerate(self.stored_frame_indices)}
            rows = [row_by_frame[frame_index] for frame_index in indices]
        return read_shard_images(self.dataset._reader, getattr(self.entry, stream), rows)

    def iterate_frames(self) -> Iterator[memoryview]:
        """Yield every stored frame as a JPEG, in order and in bounded memory."""
        return iterate_images(self.dataset.directory / SHARDS_DIRECTORY, self.entry.rgb)


def get_flow_arguments(method: str) -> list[str]:
    """Return the `preprocess` arguments that add optical flow with `method`, or with DIS if it is "none"."""
    return ["--flow", "dis" if method == "none" else method]


def iterate_images(shards_directory: StoragePath, location: ShardLocation) -> Iterator[memoryview]:
    """Yield every encoded image at `location`, in order, from the shards in `shards_directory`."""
    for start in range(0, location.image_count, IMAGES_PER_BATCH):
        rows = range(start, min(start + IMAGES_PER_BATCH, location.image_count))
        # A new memory mapping for each record batch releases the pages that have been read.
        yield from read_shard_images(ByteRangeReader(shards_directory), location, rows)


def read_shard_images(reader: ByteRangeReader, location: ShardLocation, rows: Sequence[int]) -> list[memoryview]:
    """Return the encoded images at `rows` of `location`. Rows may repeat and come in any order.

    It takes two rounds of reads: the offset buffers of the record batches, and then the images.
    """
    unique_rows = sorted(set(rows))
    if not 0 <= unique_rows[0] <= unique_rows[-1] < location.image_count:
        raise IndexError(
            f"Rows {unique_rows[0]} to {unique_rows[-1]} are out of range for {location.image_count} images."
        )
    rows_by_batch = {batch: list(group) for batch, group in groupby(unique_rows, lambda row: row // IMAGES_PER_BATCH)}

    offset_ranges = []
    for batch in rows_by_batch:
        image_count = min(IMAGES_PER_BATCH, location.image_count - batch * IMAGES_PER_BATCH)
        start = location.offsets_positions[batch]
        offset_ranges.append((start, start + _OFFSET_BYTES * (image_count + 1)))

    image_ranges = []
    for batch, offset_buffer in zip(rows_by_batch, reader.read(location.shard, offset_ranges), strict=True):
        offsets = offset_buffer.cast("q")
        data_position = location.data_positions[batch]
        for row in rows_by_batch[batch]:
            row_in_batch = row % IMAGES_PER_BATCH
            image_ranges.append((data_position + offsets[row_in_batch], data_position + offsets[row_in_batch + 1]))

    images = dict(zip(unique_rows, reader.read(location.shard, image_ranges), strict=True))
    return [images[row] for row in rows]


def read_manifest(directory: StoragePath, digest: str | None = None) -> Manifest:
    """Return the manifest of the dataset in `directory`: that of version `digest`, by default the latest."""
    path = directory / MANIFEST_FILENAME if digest is None else directory / VERSIONS_DIRECTORY / f"{digest}.json"
    if not path.is_file():
        raise UserError(_describe_missing_manifest(directory, digest))
    fields = path.read_json()
    require(isinstance(fields, dict) and "shards" in fields, f"{path} is not a kinoray dataset manifest.")
    check_format_version(fields.get("format_version"), FORMAT_VERSION, directory)
    return Manifest.from_json(fields)


def _describe_missing_manifest(directory: StoragePath, digest: str | None) -> str:
    if digest is not None:
        return f"{directory} does not contain dataset version {digest}."
    if is_output_directory(directory, OutputKind.DATASET):
        return f"Dataset {directory} is incomplete. Run the same `kinoray preprocess` command again to finish it."
    if directory.is_directory():  # It probably holds the source videos.
        command = format_command("preprocess", directory, "--out", "DATASET")
    else:
        command = format_command("preprocess", "VIDEOS", "--out", directory)
    return f"There is no dataset at {directory}. Create one with:\n  {command}"
