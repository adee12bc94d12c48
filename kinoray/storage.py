"""One path type for files and directories on a local file system, S3 or Google Cloud Storage."""

from __future__ import annotations

import hashlib
import io
import json
import math
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
from pyarrow import fs

from kinoray import object_store
from kinoray.errors import UserError, require

TEMPORARY_SUFFIX = ".unfinished"  # The suffix of a file that is still being written.

_HASH_BUFFER_BYTES = 2**24
_RAY_WORKING_DIRECTORY_MARKER = "/runtime_resources/working_dir_files/"


class FileInfo(NamedTuple):
    """A file that `StoragePath.walk` found."""

    path: str  # Relative to the walked directory, with forward slashes.
    size_bytes: int
    modified_ns: int


@dataclass(frozen=True)
class StoragePath:
    """An absolute local path, or an `s3://` or `gs://` URI. Use `parse` to create one from user input."""

    uri: str

    @classmethod
    def parse(cls, path: str | os.PathLike[str]) -> StoragePath:
        """Return the normalized form of `path`, which is a local path or a URI.

        Raises:
            UserError: If the URI has an unsupported scheme, contains credentials or a query, or is unreachable.
        """
        scheme, separator, remainder = os.fspath(path).partition("://")
        if not separator:
            return cls(os.path.abspath(os.path.expanduser(path)))
        require(
            scheme in object_store.ENVIRONMENT_VARIABLES_BY_SCHEME,
            f"The URI scheme {scheme}:// is not supported. Use a local path, s3://… or gs://….",
        )
        bucket = remainder.partition("/")[0]
        require(
            "@" not in bucket and ":" not in bucket and "?" not in remainder,
            "A storage URI must not contain credentials or options, because it is saved with datasets and runs. "
            f"Set {object_store.ENVIRONMENT_VARIABLES_BY_SCHEME[scheme]} instead.",
        )
        object_store.check_reachable(scheme, bucket)
        return cls(f"{scheme}://{remainder.rstrip('/')}")

    def __truediv__(self, name: str) -> StoragePath:
        return StoragePath(f"{self.uri.rstrip('/')}/{name}")

    def __str__(self) -> str:
        """Return the path for display: relative if it is under the working directory, and otherwise absolute."""
        return self.uri.removeprefix(os.getcwd() + os.sep)

    @property
    def is_local(self) -> bool:
        """Whether the path is on a mounted file system rather than in object storage."""
        return self.uri.startswith("/")

    @property
    def name(self) -> str:
        """The last component of the path."""
        return self.uri.rpartition("/")[2]

    @property
    def parent(self) -> StoragePath:
        """The directory that contains this path."""
        return StoragePath(self.uri.rpartition("/")[0] or "/")

    @property
    def _filesystem_path(self) -> str:
        return self.uri if self.is_local else self.uri.partition("://")[2]

    @property
    def _filesystem(self) -> fs.FileSystem:
        if self.is_local:
            return fs.LocalFileSystem()
        scheme, _, remainder = self.uri.partition("://")
        return object_store.get_filesystem(scheme, bucket=remainder.partition("/")[0])

    def _get_file_type(self) -> fs.FileType:
        return self._filesystem.get_file_info(self._filesystem_path).type

    def check_persistent(self, option_name: str = "--out") -> None:
        """Raise a `UserError` that names `option_name` if this path is in a Ray job's temporary working directory.

        A job submitted with `--working-dir` runs in a copy of that directory, which Ray later deletes.
        """
        require(
            _RAY_WORKING_DIRECTORY_MARKER not in self.uri,
            f"{self} is inside the job's temporary working directory, which Ray deletes. "
            f"Set {option_name} to an absolute path or a URI.",
        )

    def contains(self, uri: str) -> bool:
        """Return whether `uri` is this directory or a path under it."""
        return f"{uri}/".startswith(f"{self.uri.rstrip('/')}/")

    def exists(self) -> bool:
        """Return whether a file or directory exists at this path."""
        return self._get_file_type() != fs.FileType.NotFound

    def is_file(self) -> bool:
        """Return whether this path is an existing file."""
        return self._get_file_type() == fs.FileType.File

    def is_directory(self) -> bool:
        """Return whether this path is an existing directory."""
        return self._get_file_type() == fs.FileType.Directory

    def list_names(self) -> list[str]:
        """Return the sorted names of this directory's entries, or an empty list if it does not exist."""
        if self.uri.startswith("gs://"):  # On GCS, pyarrow's non-recursive listing omits subdirectories.
            return sorted({file.path.partition("/")[0] for file in self.walk()})
        selector = fs.FileSelector(self._filesystem_path, allow_not_found=True)
        return sorted(info.base_name for info in self._filesystem.get_file_info(selector))

    def walk(self) -> Iterator[FileInfo]:
        """Yield every file under this directory, grouped by directory.

        On a local file system, it follows symbolic links except cyclic ones, and skips hidden directories.
        """
        if self.is_local:
            yield from _walk_local_directory(self.uri, prefix="", ancestors=())
            return
        selector = fs.FileSelector(self._filesystem_path, allow_not_found=True, recursive=True)
        infos = self._filesystem.get_file_info(selector)
        prefix_length = len(self._filesystem_path) + 1
        for info in sorted(infos, key=lambda info: info.path.rpartition("/")):
            if info.is_file:
                yield FileInfo(info.path[prefix_length:], info.size, info.mtime_ns or 0)

    def open_random_access(self) -> pa.NativeFile:
        """Return a pyarrow file that supports reads at any offset. A local file is memory-mapped."""
        if self.is_local:
            return pa.memory_map(self.uri)
        return self._filesystem.open_input_file(self._filesystem_path)

    def open_stream(self) -> BinaryIO:
        """Return a seekable binary stream, for libraries that expect a Python file object."""
        if self.is_local:
            return open(self.uri, "rb")
        return io.BufferedReader(object_store.LazySeekReader(self.open_random_access()))

    def read_bytes(self) -> bytes:
        """Return the file's content."""
        with self._filesystem.open_input_stream(self._filesystem_path, compression=None) as file:
            return file.read()

    def read_json(self) -> Any:
        """Return the file's parsed content, or raise `UserError` if it is not valid JSON."""
        try:
            return json.loads(self.read_bytes())
        except ValueError as error:
            raise UserError(f"{self} is not valid JSON: {error}") from error

    def compute_sha256(self) -> str:
        """Return the hexadecimal SHA-256 digest of the file's content."""
        file = self._filesystem.open_input_stream(
            self._filesystem_path, compression=None, buffer_size=_HASH_BUFFER_BYTES
        )
        with file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    @contextmanager
    def as_local_file(self) -> Iterator[Path]:
        """Yield a local path with this file's content: the file itself, or a temporary download."""
        if self.is_local:
            yield Path(self.uri)
            return
        with tempfile.TemporaryDirectory() as directory:
            local_path = Path(directory, self.name)
            local_path.write_bytes(self.read_bytes())
            yield local_path

    @contextmanager
    def write_atomically(self) -> Iterator[Path]:
        """Yield a temporary local path to write to, and publish it at this path if the block succeeds.

        Readers never see a partially written file. Missing parent directories are created.
        """
        self.check_persistent()
        directory = Path(self.parent.uri if self.is_local else tempfile.gettempdir())
        directory.mkdir(parents=True, exist_ok=True)
        temporary_path = directory / f"{uuid.uuid4().hex}{TEMPORARY_SUFFIX}"
        try:
            yield temporary_path
            if self.is_local:
                with temporary_path.open("rb") as file:
                    os.fsync(file.fileno())
                temporary_path.replace(self.uri)
            else:
                fs.copy_files(str(temporary_path), self._filesystem_path, destination_filesystem=self._filesystem)
        finally:
            temporary_path.unlink(missing_ok=True)

    def write_bytes(self, data: bytes) -> None:
        """Atomically replace the file's content with `data`."""
        with self.write_atomically() as temporary_path:
            temporary_path.write_bytes(data)

    def write_json(self, value: object) -> None:
        """Atomically replace the file's content with `value` as indented JSON."""
        self.write_bytes(json.dumps(value, indent=1).encode() + b"\n")

    def delete(self) -> None:
        """Delete the file."""
        self._filesystem.delete_file(self._filesystem_path)

    def get_free_bytes(self) -> float:
        """Return the free disk space at this path in bytes, or infinity for object storage."""
        return shutil.disk_usage(self.uri).free if self.is_local else math.inf


def _walk_local_directory(directory: str, prefix: str, ancestors: tuple[str, ...]) -> Iterator[FileInfo]:
    """Yield the files under `directory` with `prefix` on their paths. `ancestors` are real paths, to detect cycles."""
    real_path = os.path.realpath(directory)
    if real_path in ancestors:
        return
    entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    for entry in entries:
        # A broken link is listed, so that it is reported when the caller opens it.
        is_broken_link = entry.is_symlink() and not os.path.exists(entry)
        if entry.is_file() or is_broken_link:
            stat = entry.stat(follow_symlinks=not is_broken_link)
            yield FileInfo(prefix + entry.name, stat.st_size, stat.st_mtime_ns)
    for entry in entries:
        if entry.is_dir() and not entry.name.startswith(".") and entry.name != "lost+found":
            yield from _walk_local_directory(entry.path, f"{prefix}{entry.name}/", (*ancestors, real_path))
