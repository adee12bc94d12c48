"""Tests against an emulator of Google Cloud Storage (GCS), on loopback."""

import io
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pytest
import requests
from gcp_storage_emulator.server import create_server
from hypothesis import given
from hypothesis import strategies as st

from kinoray.cluster.processes import find_free_port
from kinoray.object_store import LazySeekReader
from tests.support.shell import Shell

VIDEOS_URI = "gs://bucket/my videos"
DATASET_URI = "gs://bucket/shards"


class FakeMetadataHandler(BaseHTTPRequestHandler):
    """Issues access tokens, as the metadata server of Google Compute Engine does."""

    def do_GET(self):
        response = {
            "access_token": "only-for-tests",
            "expires_in": 3600,
            "token_type": "Bearer",
            "email": "tests@example.com",
            "scopes": [],
        }
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def emulator_url():
    port = find_free_port()
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket")
    server.start()
    yield f"http://127.0.0.1:{port}"
    server.stop()


@pytest.fixture(scope="module")
def gcs_shell(emulator_url, tmp_path_factory):
    """A shell whose commands use the emulator and a fake metadata server."""
    metadata_server = ThreadingHTTPServer(("127.0.0.1", 0), FakeMetadataHandler)
    threading.Thread(target=metadata_server.serve_forever, daemon=True).start()
    with Shell(tmp_path_factory.mktemp("gcs_shell")) as shell:
        shell.environment.pop("GOOGLE_APPLICATION_CREDENTIALS", None)
        shell.environment["CLOUD_STORAGE_EMULATOR_ENDPOINT"] = emulator_url
        shell.environment["GCE_METADATA_ROOT"] = f"127.0.0.1:{metadata_server.server_port}"
        yield shell
    metadata_server.shutdown()


def upload_object(emulator_url, name, data):
    response = requests.post(
        f"{emulator_url}/upload/storage/v1/b/bucket/o",
        data,
        params={"uploadType": "media", "name": name},
        headers={"Content-Type": "application/octet-stream"},
    )
    response.raise_for_status()


@pytest.fixture(scope="module")
def preprocess_summary(emulator_url, gcs_shell, video_directory):
    """The output of preprocessing `video_directory` from VIDEOS_URI into DATASET_URI."""
    for path in video_directory.rglob("*.mp4"):
        upload_object(emulator_url, f"my videos/{path.relative_to(video_directory)}", path.read_bytes())
    return gcs_shell.run_json("preprocess", VIDEOS_URI, "--out", DATASET_URI)


def test_dataset_matches_the_local_dataset(gcs_shell, preprocess_summary, video_directory):
    local_summary = gcs_shell.run_json("preprocess", video_directory, "--out", "shards")
    assert preprocess_summary["digest"] == local_summary["digest"]


def test_shard_checksums_verify(gcs_shell, preprocess_summary):
    gcs_shell.run("kinoray", "inspect", DATASET_URI, "--verify")


def test_output_directory_with_only_subdirectories_is_rejected(emulator_url, gcs_shell, video_directory):
    upload_object(emulator_url, "documents/letters/first.txt", b"Dear")
    result = gcs_shell.run("kinoray", "preprocess", video_directory, "--out", "gs://bucket/documents", exit_code=2)
    assert "letters" in result.stderr


def test_missing_credentials_error_names_the_variable(gcs_shell, monkeypatch):
    monkeypatch.setitem(gcs_shell.environment, "GOOGLE_APPLICATION_CREDENTIALS", "no-such-key.json")
    result = gcs_shell.run("kinoray", "inspect", "gs://bucket/a", exit_code=2)
    assert "Check GOOGLE_APPLICATION_CREDENTIALS" in result.stderr


class StrictSeekReader(pa.BufferReader):
    """Rejects a seek to the end of the file or beyond, as GCS does and the emulator does not."""

    def seek(self, position):
        assert position < self.size()
        return super().seek(position)


SEEKS_AND_READS = st.tuples(
    st.integers(-9, 9), st.sampled_from([os.SEEK_SET, os.SEEK_CUR, os.SEEK_END]), st.integers(0, 9)
)


@given(data=st.binary(min_size=1), operations=st.lists(SEEKS_AND_READS))
def test_lazy_seek_reader_matches_bytes_io_without_seeking_to_the_end(data, operations):
    reference = io.BytesIO(data)
    reader = LazySeekReader(StrictSeekReader(data))
    for offset, whence, byte_count in operations:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: reference.tell(), os.SEEK_END: len(data)}[whence]
        if origin + offset >= 0:
            assert reader.seek(offset, whence) == reference.seek(offset, whence)
        assert reader.read(byte_count) == reference.read(byte_count)
