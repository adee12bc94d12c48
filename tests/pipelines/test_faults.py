"""`kinoray preprocess` as a subprocess, while processes are killed and the disk fills up."""

import shutil
import subprocess
from contextlib import suppress

import psutil
import pytest

from kinoray.data.dataset import Dataset
from kinoray.video.synthetic import write_video
from tests.support.media import make_texture
from tests.support.shell import wait_until

pytestmark = pytest.mark.faults

VIDEO_COUNT = 32


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Videos that give about 130 MB of frames, so that a job runs long enough to be interrupted."""
    directory = tmp_path_factory.mktemp("long")
    write_video(directory / "0.mp4", [make_texture(192, 256)] * 150)
    for index in range(1, VIDEO_COUNT):
        shutil.copy(directory / "0.mp4", directory / f"{index}.mp4")
    return directory


@pytest.fixture(params=["threads", "ray"])
def execution_mode(request, shell):
    if request.param == "ray":
        shell.environment["RAY_ADDRESS"] = "local"


@pytest.fixture
def small_disk(tmp_path):
    """The mount point of a 5 MB file system."""
    mount_point = tmp_path / "disk"
    mount_point.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=5m", "tmpfs", mount_point], capture_output=True).returncode:
        pytest.skip("requires permission to mount a tmpfs")
    yield mount_point
    subprocess.run(["umount", "--lazy", mount_point], check=True)


def resize_disk(mount_point, size):
    subprocess.run(["mount", "-o", f"remount,size={size}", mount_point], check=True)


def list_finished_shards(out):
    return {metadata_path.with_suffix(".arrow").name for metadata_path in out.glob("shards/*.json")}


def kill_ray_workers(job):
    """Kill the Ray workers of `job` that have a decoder process, and return their number."""
    killed_count = 0
    for process in job.children(recursive=True):
        with suppress(psutil.Error):
            if "kinoray.video.decoder_process" in process.cmdline():
                process.parent().kill()
                killed_count += 1
    return killed_count


def assert_dataset_complete(out, reused_shards):
    dataset = Dataset(out)
    assert [video.id for video in dataset] == [f"{index}.mp4" for index in range(VIDEO_COUNT)]
    assert not dataset.manifest.failures
    assert all(map(dataset.is_shard_intact, dataset.manifest.shards))
    assert not list(out.rglob("*.unfinished"))
    assert reused_shards
    assert reused_shards < set(dataset.manifest.shards)


def test_killed_job_resumes_and_survives_killed_workers(shell, source, tmp_path):
    out = tmp_path / "out"
    command = ("kinoray", "preprocess", source, "--out", "out")
    job = shell.start(*command)
    wait_until(lambda: len(list_finished_shards(out)) >= 2)
    shell.kill(job)
    finished_shards = list_finished_shards(out)
    assert "is incomplete" in shell.run("kinoray", "inspect", "out", exit_code=2).stderr

    shell.environment["RAY_ADDRESS"] = "local"
    job = shell.start(*command)
    wait_until(lambda: len(list_finished_shards(out)) > len(finished_shards))
    assert kill_ray_workers(job) > 0
    _, stderr = job.communicate(timeout=300)
    assert job.returncode == 0, stderr
    assert "more already stored" in stderr
    assert_dataset_complete(out, finished_shards)


def test_ctrl_c_leaves_no_process(execution_mode, shell, source, tmp_path):
    job = shell.start("kinoray", "preprocess", source, "--out", "out")
    wait_until(lambda: list_finished_shards(tmp_path / "out"))
    shell.interrupt(job)


def test_insufficient_disk_space_is_detected_before_decoding(execution_mode, shell, source, small_disk):
    result = shell.run("kinoray", "preprocess", source, "--out", small_disk / "out", exit_code=2)
    assert "Not enough disk space" in result.stderr
    assert not list_finished_shards(small_disk / "out")


def test_job_resumes_after_disk_fills_up(execution_mode, shell, source, small_disk):
    out = small_disk / "out"
    command = ("kinoray", "preprocess", source, "--out", out)
    resize_disk(small_disk, "400m")
    job = shell.start(*command)
    wait_until((out / "shards").exists)
    resize_disk(small_disk, "50m")  # as if another program had used the space
    _, stderr = job.communicate(timeout=300)
    assert job.returncode == 2, stderr
    assert "No space left" in stderr
    assert "Traceback" not in stderr
    finished_shards = list_finished_shards(out)

    resize_disk(small_disk, "400m")
    shell.run(*command)
    assert_dataset_complete(out, finished_shards)
