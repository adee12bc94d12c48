"""Output directory locks: a directory holds one kind of output, and one job at a time writes to it."""

import fcntl
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from pathlib import Path

from kinoray.console import print_info
from kinoray.errors import UserError, format_truncated_list, require
from kinoray.storage import TEMPORARY_SUFFIX, StoragePath

HEARTBEAT_INTERVAL_SECONDS = 2.0
LEASE_TIMEOUT_HEARTBEATS = 5  # A lease expires after this many missed heartbeats.

_LEASE_POLL_COUNT = 5
_IGNORED_NAMES = (".DS_Store", "lost+found")


class OutputKind(Enum):
    """A kind of output directory. The value is the name of the marker file that identifies and locks it."""

    DATASET = ".kinoray-dataset"
    RUN = ".kinoray-run"
    SWEEP = ".kinoray-sweep"
    PREDICTIONS = ".kinoray-folderofmaps"


def is_output_directory(directory: StoragePath, kind: OutputKind) -> bool:
    """Return whether `directory` has the marker file of `kind`."""
    return (directory / kind.value).is_file()


@contextmanager
def lock_output_directory(directory: StoragePath, kind: OutputKind) -> Iterator[None]:
    """Mark `directory` as an output directory of `kind`, and hold an exclusive lock on it.

    Temporary files that killed jobs or workers left in it are deleted on entry and on successful exit.

    Raises:
        UserError: If `directory` is a file, is not empty and not marked as `kind`, or is locked by another job.
    """
    directory.check_persistent()
    require(not directory.is_file(), f"--out {directory} is a file. Set --out to a new or empty directory.")
    names = [name for name in directory.list_names() if name not in _IGNORED_NAMES]
    require(
        kind.value in names or not names,
        f"{directory} is not a kinoray {kind.name.lower()} directory and contains other files "
        f"({format_truncated_list(names)}). Set --out to a new or empty directory.",
    )
    hold_lock = _hold_file_lock if directory.is_local else _hold_lease
    with hold_lock(directory / kind.value):
        _delete_temporary_files(directory)
        yield
        _delete_temporary_files(directory)


def _delete_temporary_files(directory: StoragePath) -> None:
    for file in list(directory.walk()):
        if file.path.endswith(TEMPORARY_SUFFIX):
            (directory / file.path).delete()


def _create_locked_error(marker: StoragePath) -> UserError:
    return UserError(f"Another job is writing to {marker.parent}. Wait for it to finish, or use a different --out.")


@contextmanager
def _hold_file_lock(marker: StoragePath) -> Iterator[None]:
    """Lock the local file `marker`. The operating system releases the lock however the process exits."""
    Path(marker.parent.uri).mkdir(parents=True, exist_ok=True)
    with open(marker.uri, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _create_locked_error(marker) from None
        yield


@contextmanager
def _hold_lease(marker: StoragePath) -> Iterator[None]:
    """Lease `marker` in object storage, which has no locks.

    The holder writes a new token to the marker on every heartbeat, and empties it on release.
    A token that stops changing belongs to a job that died.
    """
    _acquire_lease(marker)
    released = threading.Event()

    def send_heartbeats() -> None:
        while not released.wait(HEARTBEAT_INTERVAL_SECONDS):
            with suppress(OSError):
                _renew_lease(marker)

    heartbeat_thread = threading.Thread(target=send_heartbeats, daemon=True)
    heartbeat_thread.start()
    try:
        yield
    finally:
        released.set()
        heartbeat_thread.join()
        marker.write_bytes(b"")


def _acquire_lease(marker: StoragePath) -> None:
    previous_token = marker.read_bytes() if marker.is_file() else b""
    if previous_token:
        print_info(f"Checking whether another job is writing to {marker.parent}.")
        if _wait_for_token_change(marker, previous_token, LEASE_TIMEOUT_HEARTBEATS * HEARTBEAT_INTERVAL_SECONDS):
            raise _create_locked_error(marker)
    # If two jobs start at the same time, the one that writes its token last gets the lease.
    token = _renew_lease(marker)
    if _wait_for_token_change(marker, token, HEARTBEAT_INTERVAL_SECONDS / 2):
        raise _create_locked_error(marker)


def _renew_lease(marker: StoragePath) -> bytes:
    token = uuid.uuid4().hex.encode()
    marker.write_bytes(token)
    return token


def _wait_for_token_change(marker: StoragePath, token: bytes, timeout_seconds: float) -> bool:
    """Return whether the content of `marker` changes from `token` within `timeout_seconds`."""
    for _ in range(_LEASE_POLL_COUNT):
        time.sleep(timeout_seconds / _LEASE_POLL_COUNT)
        if marker.read_bytes() != token:
            return True
    return False
