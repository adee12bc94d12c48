"""Tests against a real S3 server: SeaweedFS, on loopback."""

import json
import shutil
import subprocess

import psutil
import pytest
import torch
from pyarrow import fs

from kinoray import load_model, locking
from kinoray.cluster.processes import find_free_port, is_port_open, terminate_processes
from kinoray.data.dataset import Dataset
from kinoray.errors import UserError
from kinoray.locking import OutputKind, lock_output_directory
from kinoray.storage import StoragePath
from tests.support.shell import Shell, wait_until
from tests.support.training import TINY_TSM_ARGUMENTS, make_tsm_config, train_locally

ACCESS_KEY_ID = "tests"
SECRET_ACCESS_KEY = "only-for-tests"
REGION = "us-east-1"

VIDEOS_URI = "s3://bucket/my videos"
DATASET_URI = "s3://bucket/shards"
RUN_URI = "s3://bucket/run"


def start_seaweedfs(directory, s3_port):
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": ACCESS_KEY_ID, "secretKey": SECRET_ACCESS_KEY}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    config_path = directory / "s3.json"
    config_path.write_text(json.dumps({"identities": [identity]}))
    command = [
        "weed",
        "server",
        f"-dir={directory}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=64",
        "-volume.max=30",
        "-s3",
        f"-s3.config={config_path}",
        f"-s3.port={s3_port}",
        f"-s3.port.grpc={find_free_port()}",
        "-s3.port.iceberg=0",
    ]
    for component in ("master", "volume", "filer"):
        command += [f"-{component}.port={find_free_port()}", f"-{component}.port.grpc={find_free_port()}"]
    return psutil.Popen(command, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


@pytest.fixture(scope="module")
def s3_environment(tmp_path_factory):
    """The variables for a running S3 server with one bucket. They are also set in this process."""
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS (`weed`) is not on the PATH")
    port = find_free_port()
    endpoint = f"http://127.0.0.1:{port}"
    variables = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET_ACCESS_KEY,
        "AWS_REGION": REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    server = start_seaweedfs(tmp_path_factory.mktemp("s3"), port)
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            wait_until(lambda: is_port_open(port))
            fs.S3FileSystem(region=REGION, endpoint_override=endpoint, allow_bucket_creation=True).create_dir("bucket")
            yield variables
    finally:
        terminate_processes([server], grace_period_seconds=0)


@pytest.fixture(scope="module")
def s3_shell(s3_environment, tmp_path_factory):
    with Shell(tmp_path_factory.mktemp("s3_shell")) as shell:
        shell.environment |= s3_environment
        yield shell


@pytest.fixture(scope="module")
def preprocess_summary(s3_shell, video_directory):
    """The output of preprocessing `video_directory` from VIDEOS_URI into DATASET_URI."""
    for path in video_directory.rglob("*.mp4"):
        StoragePath.parse(f"{VIDEOS_URI}/{path.relative_to(video_directory)}").write_bytes(path.read_bytes())
    return s3_shell.run_json("preprocess", VIDEOS_URI, "--out", f"{DATASET_URI}/", "--flow", "dis")


@pytest.fixture(scope="module")
def run_uri(s3_shell, preprocess_summary):
    s3_shell.run_json("train", "tsm", "--data", DATASET_URI, "--out", RUN_URI, "--cache-gb", 1, *TINY_TSM_ARGUMENTS)
    return RUN_URI


def test_dataset_matches_the_local_dataset(preprocess_summary, dataset):
    assert preprocess_summary["digest"] == dataset.manifest.digest


def test_repeated_preprocess_decodes_nothing(s3_shell, preprocess_summary):
    assert "Decoding" not in s3_shell.run("kinoray", "preprocess", VIDEOS_URI, "--out", DATASET_URI).stderr


def test_shard_checksums_verify(s3_shell, preprocess_summary):
    s3_shell.run("kinoray", "inspect", DATASET_URI, "--verify")


def test_trained_weights_match_a_local_run(run_uri, dataset, tmp_path):
    local_job, _ = train_locally(make_tsm_config(dataset, tmp_path))
    torch.testing.assert_close(load_model(f"{run_uri}/last").state_dict(), local_job.model.state_dict())


def test_training_creates_the_shard_cache_in_the_user_home(s3_shell, run_uri):
    assert (s3_shell.home_directory / ".cache/kinoray/shards.sqlite").exists()


def test_cache_holds_exactly_the_requested_frames(preprocess_summary, dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    video = Dataset(DATASET_URI, cache_gb=1)[7]
    assert video.read_images("rgb", [9, 2]) == dataset[7].read_images("rgb", [9, 2])

    shard_path = StoragePath.parse(f"{DATASET_URI}/shards/{video.entry.rgb.shard}")
    shard_content = shard_path.read_bytes()
    shard_path.delete()
    try:
        video = Dataset(DATASET_URI, cache_gb=1)[7]
        assert video.read_images("rgb", [2]) == dataset[7].read_images("rgb", [2])
        with pytest.raises(UserError, match="is missing"):
            video.read_images("rgb", [3])
    finally:
        shard_path.write_bytes(shard_content)


@pytest.fixture
def leased_directory(s3_environment, request, monkeypatch):
    monkeypatch.setattr(locking, "HEARTBEAT_INTERVAL_SECONDS", 0.2)
    return StoragePath.parse(f"s3://bucket/{request.node.name}")


def test_active_lease_blocks_another_job(leased_directory):
    with (
        lock_output_directory(leased_directory, OutputKind.DATASET),
        pytest.raises(UserError, match="Another job"),
        lock_output_directory(leased_directory, OutputKind.DATASET),
    ):
        pass


def test_lease_of_a_dead_job_expires(leased_directory):
    marker = leased_directory / ".kinoray-dataset"
    marker.write_bytes(b"stale token")
    with lock_output_directory(leased_directory, OutputKind.DATASET):
        assert marker.read_bytes() != b"stale token"
