"""`StoragePath` on a local file system. See test_object_store_*.py for S3 and Google Cloud Storage."""

import pytest

from kinoray.errors import UserError
from kinoray.storage import StoragePath


def list_walked_paths(directory):
    return [file.path for file in StoragePath.parse(directory).walk()]


def test_unsupported_scheme_is_rejected():
    with pytest.raises(UserError, match="ftp:// is not supported"):
        StoragePath.parse("ftp://videos")


def test_credentials_in_a_uri_are_rejected_and_not_echoed():
    with pytest.raises(UserError, match="must not contain credentials") as error_info:
        StoragePath.parse("s3://key:hunter/2@bucket/shards")
    assert "hunter" not in str(error_info.value)


def test_path_under_the_working_directory_is_displayed_as_relative(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert str(StoragePath.parse(tmp_path / "runs/a")) == "runs/a"


@pytest.mark.parametrize(("uri", "expected"), [("/data", True), ("/data/a", True), ("/database", False)])
def test_contains_compares_whole_components(uri, expected):
    assert StoragePath("/data").contains(uri) is expected


def test_temporary_working_directory_of_a_ray_job_is_rejected():
    path = StoragePath("/tmp/ray/session/runtime_resources/working_dir_files/package/run")
    with pytest.raises(UserError, match="Set --out to an absolute path"):
        path.check_persistent()


def test_failed_write_leaves_only_the_previous_content(tmp_path):
    path = StoragePath.parse(tmp_path / "file")
    path.write_bytes(b"previous")
    with pytest.raises(RuntimeError), path.write_atomically() as temporary_path:
        temporary_path.write_bytes(b"partial")
        raise RuntimeError
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"file": b"previous"}


def test_invalid_json_is_a_user_error(tmp_path):
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(UserError, match=r"config\.json is not valid JSON"):
        StoragePath.parse(tmp_path / "config.json").read_json()


def test_walk_follows_links_but_not_cycles(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/file").touch()
    (tmp_path / "a/cycle").symlink_to(tmp_path)
    (tmp_path / "b").symlink_to(tmp_path / "a")
    assert list_walked_paths(tmp_path) == ["a/file", "b/file"]


def test_walk_lists_broken_links(tmp_path):
    (tmp_path / "broken").symlink_to(tmp_path / "missing")
    assert list_walked_paths(tmp_path) == ["broken"]


def test_walk_skips_hidden_directories(tmp_path):
    for name in (".git", "videos"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").touch()
    assert list_walked_paths(tmp_path) == ["videos/file"]
