"""Reading byte ranges of shards: memory-mapped from disk, or fetched concurrently from object storage and cached."""

import functools
import os
import sqlite3
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Self

import pyarrow as pa

from kinoray.errors import UserError
from kinoray.storage import StoragePath

ByteRange = tuple[int, int]  # start, stop

MAX_MERGE_GAP_BYTES = 4096  # ranges at most this far apart are fetched by one request
MAX_CONCURRENT_REQUESTS = 64
MAX_OPEN_SHARDS = 8192
CACHE_PAGE_BYTES = 4096


class DiskCache:
    """A cache of at most `max_size_bytes` in the file `path`, for bytes read from object storage.

    Once it is full it keeps its entries: an epoch reads in random order, so eviction would not raise the hit rate.
    It is one SQLite database, which enforces the size limit however many workers use it. Keys are derived from
    shard names, and shards are immutable, so an entry is never stale.
    """

    def __init__(self, path: Path, max_size_bytes: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._lock = threading.Lock()
        self._connection = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
        self._connection.executescript(
            f"PRAGMA page_size = {CACHE_PAGE_BYTES}; PRAGMA synchronous = OFF;"
            f"PRAGMA max_page_count = {max(4, max_size_bytes // CACHE_PAGE_BYTES)};"
            "CREATE TABLE IF NOT EXISTS ranges (name TEXT PRIMARY KEY, data BLOB)"
        )

    @classmethod
    def open_default(cls, max_size_gb: float) -> Self:
        """Open the cache in the user's cache directory, limited to `max_size_gb` gigabytes."""
        cache_directory = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        return cls(Path(cache_directory, "kinoray", "shards.sqlite"), int(max_size_gb * 1e9))

    def get(self, key: str) -> bytes | None:
        """Return the bytes cached under `key`, or None."""
        with self._lock:
            row = self._connection.execute("SELECT data FROM ranges WHERE name = ?", (key,)).fetchone()
        return row[0] if row else None

    def put(self, key: str, data: bytes) -> None:
        """Cache `data` under `key`, unless the cache is full."""
        with self._lock, suppress(sqlite3.OperationalError):
            self._connection.execute("INSERT OR IGNORE INTO ranges VALUES (?, ?)", (key, data))


class ByteRangeReader:
    """Reads byte ranges of the shards in `directory`, through `cache` if they are remote. Thread-safe."""

    def __init__(self, directory: StoragePath, cache: DiskCache | None = None) -> None:
        self.directory = directory
        self.cache = cache
        self._request_pool = ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS)
        self._get_shard = functools.lru_cache(maxsize=MAX_OPEN_SHARDS)(self._open_shard)

    def read(self, shard: str, ranges: Sequence[ByteRange]) -> list[memoryview]:
        """Return the bytes of each of `ranges`, which must be sorted and disjoint, in the file named `shard`."""
        try:
            if self.directory.is_local:
                contents = self._get_shard(shard)
                buffers = [contents[start:stop] for start, stop in ranges]
            else:
                buffers = self._read_remote(shard, ranges)
        except FileNotFoundError as error:
            raise UserError(
                f"Shard {self.directory / shard} is missing. Run `kinoray preprocess` again to rebuild it."
            ) from error
        if any(len(buffer) != stop - start for buffer, (start, stop) in zip(buffers, ranges, strict=True)):
            raise UserError(f"Shard {self.directory / shard} is corrupt. Delete it and run `kinoray preprocess` again.")
        return buffers

    def _open_shard(self, shard: str) -> memoryview | pa.NativeFile:
        file = (self.directory / shard).open_random_access()
        if not self.directory.is_local:
            return file
        with file:  # The mapping outlives the file descriptor, so thousands of shards can be open at once.
            return memoryview(file.read_buffer()).cast("B")

    def _read_remote(self, shard: str, ranges: Sequence[ByteRange]) -> list[memoryview]:
        cache_keys = {(start, stop): f"{shard}-{start}-{stop}" for start, stop in ranges}
        buffers: dict[ByteRange, bytes] = {}
        if self.cache:
            buffers = {byte_range: data for byte_range, key in cache_keys.items() if (data := self.cache.get(key))}

        def fetch_group(group: list[ByteRange]) -> None:
            group_start = group[0][0]
            group_size = group[-1][1] - group_start
            data = self._get_shard(shard).read_at(group_size, group_start)  # type: ignore[union-attr]
            for start, stop in group:
                buffers[start, stop] = data[start - group_start : stop - group_start]
                if self.cache and len(data) == group_size:
                    self.cache.put(cache_keys[start, stop], buffers[start, stop])

        groups = _group_nearby_ranges(byte_range for byte_range in ranges if byte_range not in buffers)
        list(self._request_pool.map(fetch_group, groups))
        return [memoryview(buffers[byte_range]) for byte_range in ranges]


def _group_nearby_ranges(ranges: Iterable[ByteRange]) -> list[list[ByteRange]]:
    groups: list[list[ByteRange]] = []
    previous_stop = 0
    for start, stop in ranges:
        if not groups or start - previous_stop > MAX_MERGE_GAP_BYTES:
            groups.append([])
        groups[-1].append((start, stop))
        previous_stop = stop
    return groups
