"""`ray job submit` of the job scripts to the cluster from `kinoray cluster up`, as in the README."""

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import safetensors.torch
import timm

from kinoray.cluster.processes import find_free_port
from kinoray.data.dataset import Dataset
from tests.support.network import is_loopback_only
from tests.support.shell import REPOSITORY_ROOT, Shell, wait_until
from tests.support.training import TINY_TSM_ARGUMENTS

SUBMIT_WITH_UPLOAD = ["ray", "job", "submit", "--working-dir", ".", "--"]


@dataclass(frozen=True)
class ClusterSession:
    """What was observed between `kinoray cluster up` and `kinoray cluster down`."""

    shell: Shell
    was_running: bool
    was_loopback_only: bool
    training_log: str


def create_checkout(directory, video_directory):
    """Copy the code to `directory`, and 8 videos of two classes to its data/videos."""
    for name in ("kinoray", "pipelines", "training"):
        shutil.copytree(REPOSITORY_ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(REPOSITORY_ROOT / ".gitignore", directory)
    for class_name in ("left", "right"):
        shutil.copytree(video_directory / "train" / class_name, directory / "data/videos" / class_name)


def cache_resnet18_weights(huggingface_home):
    """Put random weights in the Hugging Face cache, so that the default `--weights imagenet` needs no download."""
    revision = "0" * 40
    repository = huggingface_home / "hub/models--timm--resnet18.tv_in1k"
    snapshot = repository / "snapshots" / revision
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    safetensors.torch.save_file(timm.create_model("resnet18").state_dict(), snapshot / "model.safetensors")


def start_cluster(shell):
    """Start the cluster without the virtual environment on PATH: it must give its interpreter to jobs by itself."""
    original_path = shell.environment["PATH"]
    shell.environment["PATH"] = os.defpath
    shell.run(Path(sys.executable).with_name("kinoray"), "cluster", "up", "--dashboard-port", find_free_port())
    shell.environment["PATH"] = original_path


@pytest.fixture(scope="module")
def session(ray_cluster, video_directory, tmp_path_factory):
    """Start a cluster in a checkout, submit both scripts without flags and one with --working-dir, and stop it."""
    with Shell(tmp_path_factory.mktemp("checkout")) as shell:
        create_checkout(shell.directory, video_directory)
        cache_resnet18_weights(shell.scratch_directory)
        shell.environment |= {"HF_HOME": str(shell.scratch_directory), "HF_HUB_OFFLINE": "1"}

        start_cluster(shell)
        was_running = shell.run_json("cluster", "status")["running"]
        was_loopback_only = is_loopback_only(shell)

        shell.run("ray", "job", "submit", "pipelines/preprocess.py")
        training_log = shell.run("ray", "job", "submit", "training/tsm.py").stdout
        shell.run(*SUBMIT_WITH_UPLOAD, "pipelines/preprocess.py", "--out", "data/small", "--short-side", 32)

        shell.run("kinoray", "cluster", "down")
        yield ClusterSession(shell, was_running, was_loopback_only, training_log)


def test_cluster_up_starts_a_cluster(session):
    assert session.was_running


def test_cluster_listens_only_on_loopback(session):
    assert session.was_loopback_only


def test_preprocess_script_needs_no_flags(session):
    assert len(Dataset(session.shell.directory / "data/shards")) == 8


def test_training_script_needs_no_flags(session):
    assert "Validation top-1" in session.training_log
    assert len(list(session.shell.directory.glob("runs/tsm-*/best/model.safetensors"))) == 1


def test_preprocessing_with_uploaded_working_directory_writes_to_the_checkout(session):
    assert len(Dataset(session.shell.directory / "data/small")) == 8


@pytest.mark.slow
def test_training_with_uploaded_working_directory_writes_to_the_checkout(shell, video_directory, dataset):
    create_checkout(shell.directory, video_directory)
    start_cluster(shell)
    arguments = ["--data", dataset.directory.uri, "--out", "runs/tiny", *TINY_TSM_ARGUMENTS]
    shell.run(*SUBMIT_WITH_UPLOAD, "training/tsm.py", *arguments)
    assert (shell.directory / "runs/tiny/last/config.json").is_file()


def test_cluster_down_leaves_no_process(session):
    wait_until(lambda: not session.shell.list_processes(), timeout_seconds=5)
    assert not session.shell.run_json("cluster", "status")["running"]


def test_cluster_down_does_not_stop_other_ray_instances(session):
    import ray

    assert ray.get(ray.remote(lambda: "alive").remote()) == "alive"
