"""Locks on a local file system. See test_object_store_s3.py for leases."""

import pytest

from kinoray.errors import UserError
from kinoray.locking import OutputKind, is_output_directory, lock_output_directory
from kinoray.storage import TEMPORARY_SUFFIX, StoragePath


@pytest.fixture
def directory(tmp_path):
    return StoragePath.parse(tmp_path / "output")


def lock_and_release(directory, kind=OutputKind.RUN):
    with lock_output_directory(directory, kind):
        pass


def test_lock_marks_the_directory_with_its_kind(directory):
    lock_and_release(directory)
    assert [kind for kind in OutputKind if is_output_directory(directory, kind)] == [OutputKind.RUN]


def test_locked_directory_is_rejected(directory):
    with lock_output_directory(directory, OutputKind.RUN), pytest.raises(UserError, match="Another job is writing"):
        lock_and_release(directory)


def test_directory_of_another_kind_is_rejected(directory):
    lock_and_release(directory, OutputKind.DATASET)
    with pytest.raises(UserError, match="is not a kinoray run directory"):
        lock_and_release(directory, OutputKind.RUN)


def test_directory_with_unrelated_files_is_rejected(directory):
    (directory / "notes.txt").write_bytes(b"")
    with pytest.raises(UserError, match=r"contains other files \(notes\.txt\)"):
        lock_and_release(directory)


def test_file_is_rejected(directory):
    directory.write_bytes(b"")
    with pytest.raises(UserError, match="is a file"):
        lock_and_release(directory)


def test_lock_deletes_only_temporary_files(directory):
    lock_and_release(directory)
    (directory / "checkpoints/complete").write_bytes(b"")
    (directory / f"checkpoints/partial{TEMPORARY_SUFFIX}").write_bytes(b"")
    with lock_output_directory(directory, OutputKind.RUN):
        assert (directory / "checkpoints").list_names() == ["complete"]
