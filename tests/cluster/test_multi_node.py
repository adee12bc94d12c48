"""Fault injection on a head and two workers without a shared file system, with MLflow on PostgreSQL and S3 storage.

Run these tests as root with `make test-cluster`, which gives them a separate network namespace.
They share one cluster and must run in file order, because the faults remove nodes from it.
"""

import json
import re
import socket
import subprocess
import tempfile
import time
import uuid
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import mlflow
import pytest
import requests
import safetensors.torch
import torch

from kinoray import load_model
from kinoray.data.dataset import Dataset
from kinoray.storage import StoragePath
from kinoray.training.checkpoint import CheckpointStore
from kinoray.video.synthetic import write_video
from tests.support.media import make_texture
from tests.support.nodes import SECRET_VARIABLES, SimulatedCluster
from tests.support.shell import Shell, wait_until
from tests.support.training import TINY_TSM_ARGUMENTS

pytestmark = pytest.mark.cluster

DASHBOARD_URL = "http://ray-head:8265"
BUCKET_URI = "s3://kinoray"
VIDEOS_URI = f"{BUCKET_URI}/videos"
DATASET_URI = f"{BUCKET_URI}/shards"
RUN_URI = f"{BUCKET_URI}/run"

VIDEO_COUNT = 32
VALIDATION_VIDEO_COUNT = 4
FRAME_COUNT = 300
EPOCH_COUNT = 40
BATCH_SIZE = 4
STEPS_PER_EPOCH = (VIDEO_COUNT - VALIDATION_VIDEO_COUNT) // BATCH_SIZE
LOG_INTERVAL_STEPS = 4
MLFLOW_OUTAGE_SECONDS = 60

TRAIN_COMMAND = ("kinoray", "train", "tsm", "--data", DATASET_URI, *TINY_TSM_ARGUMENTS)
RESTART_MESSAGE = "Restarted from the last checkpoint"


class SubmittedJob:
    """A running `ray job submit` of `command` from `shell`, with `submit_options` for the submission itself."""

    def __init__(self, shell, *command, submit_options=()):
        self._log_path = shell.scratch_directory / f"{uuid.uuid4().hex}.log"
        with self._log_path.open("w") as log_file:
            self.process = subprocess.Popen(
                ["ray", "job", "submit", *submit_options, "--", *map(str, command)],
                cwd=shell.directory,
                env=shell.environment | {"PYTHONUNBUFFERED": "1"},
                stdout=log_file,
                stderr=log_file,
            )

    def read_output(self):
        return self._log_path.read_text()

    def wait_until(self, condition):
        """Wait for `condition`. Fail with the job's output on a timeout, or if the job exits first."""

        def check_condition():
            has_exited = self.process.poll() is not None
            is_met = condition()
            assert is_met or not has_exited
            time.sleep(0.1)
            return is_met

        try:
            wait_until(check_condition)
        except AssertionError:
            pytest.fail(self.read_output())

    def wait_for_output(self, text, count=1):
        self.wait_until(lambda: self.read_output().count(text) >= count)

    def wait_for_next_epoch(self):
        self.wait_for_output("\nepoch", self.read_output().count("\nepoch") + 1)

    def wait_for_exit(self, exit_code=0):
        """Assert that the job exits with `exit_code` and no traceback, and return its output."""
        assert self.process.wait(timeout=400) == exit_code, self.read_output()
        output = self.read_output()
        assert "Traceback" not in output, output
        return output


@pytest.fixture(scope="module")
def cluster():
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], "Run these tests with `make test-cluster`."
    with tempfile.TemporaryDirectory(prefix="k", dir="/tmp") as directory:  # Ray's socket paths have a length limit.
        Path(directory).chmod(0o755)
        cluster = SimulatedCluster(Path(directory))
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.close()


@pytest.fixture(scope="module")
def client(cluster):
    """A shell outside the cluster with the documented client variables, which are also set in this process."""
    variables = cluster.services["ray-head"]["environment"] | {"RAY_ADDRESS": DASHBOARD_URL, "RAY_AUTH_MODE": "token"}
    directory = cluster.directory / "client"
    directory.mkdir()
    (directory / "notes.txt").touch()  # Content for --working-dir to upload.
    with pytest.MonkeyPatch.context() as patch, Shell(directory) as shell:
        for name, value in variables.items():
            patch.setenv(name, value)
        shell.environment |= variables
        yield shell


def simulate_storage_outage(cluster, duration_seconds=6):
    proxy = cluster.storage_proxy
    proxy.rejected_count = 0
    proxy.reject_requests = True
    wait_until(lambda: proxy.rejected_count)
    time.sleep(duration_seconds)
    proxy.reject_requests = False


# Authentication


@pytest.mark.parametrize(
    "auth_variables",
    [{"RAY_AUTH_MODE": "disabled"}, {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "wrong"}],
    ids=["no token", "wrong token"],
)
def test_job_submission_requires_the_token(client, auth_variables):
    environment = {name: value for name, value in client.environment.items() if not name.startswith("RAY_AUTH")}
    result = subprocess.run(
        ["ray", "job", "submit", "--", "true"], env=environment | auth_variables, capture_output=True, text=True
    )
    assert result.returncode != 0
    assert "AuthenticationError" in result.stderr


def test_job_api_requires_the_token(client):
    assert requests.post(f"{DASHBOARD_URL}/api/jobs/", json={"entrypoint": "true"}).status_code == 401
    assert not client.run_json("cluster", "status")["jobs"]


# Preprocessing


@pytest.fixture(scope="module")
def remote_dataset(cluster, client):
    """A dataset whose preprocessing went through a storage outage and the loss of a worker node."""
    for seed, split in enumerate(["train", "val"]):  # Validation would leave out a copy of a training video.
        write_video(cluster.directory / f"{split}.mp4", [make_texture(96, 128, seed)] * FRAME_COUNT)
    for index in range(VIDEO_COUNT):
        split = "val" if index >= VIDEO_COUNT - VALIDATION_VIDEO_COUNT else "train"
        video_bytes = (cluster.directory / f"{split}.mp4").read_bytes()
        StoragePath.parse(f"{VIDEOS_URI}/{split}/{index % 2}/{index}.mp4").write_bytes(video_bytes)
    directory = StoragePath.parse(DATASET_URI)

    job = SubmittedJob(client, "kinoray", "preprocess", VIDEOS_URI, "--out", DATASET_URI)
    job.wait_until(lambda: all(worker.find_processes("kinoray.video.decoder_process") for worker in cluster.workers))
    simulate_storage_outage(cluster)
    shard_file_count = len((directory / "shards").list_names())
    job.wait_until(lambda: len((directory / "shards").list_names()) > shard_file_count)
    cluster.power_off_worker(0)
    assert "manifest.json" not in directory.list_names(), "The job finished before the fault."
    cluster.add_workers(1)
    job.wait_for_exit()
    return Dataset(DATASET_URI)


def list_shard_names():
    return [name for name in StoragePath.parse(f"{DATASET_URI}/shards").list_names() if name.endswith(".arrow")]


def test_all_videos_are_stored_completely(remote_dataset):
    assert not remote_dataset.manifest.failures
    assert [video.entry.frame_count for video in remote_dataset] == [FRAME_COUNT] * VIDEO_COUNT


def test_storage_holds_exactly_the_intact_shards_of_the_manifest(remote_dataset):
    shard_names = list_shard_names()
    assert set(shard_names) == set(remote_dataset.manifest.shards)
    assert all(map(remote_dataset.is_shard_intact, shard_names))


def test_no_video_is_stored_twice(remote_dataset):
    stored_count = 0
    for name in list_shard_names():
        metadata = StoragePath.parse(f"{DATASET_URI}/shards/{name.removesuffix('.arrow')}.json").read_json()
        stored_count += len(metadata["videos"])
    assert stored_count == VIDEO_COUNT


# Invalid training jobs


@pytest.fixture(scope="module")
def invalid_job_outputs(cluster, client, remote_dataset):
    """The outputs of invalid training jobs, which run concurrently, by case name."""
    upload_options = ("--working-dir", ".")
    without_tracking_uri = ("env", "-u", "MLFLOW_TRACKING_URI")
    jobs = {
        "too many workers": SubmittedJob(
            client, *TRAIN_COMMAND, "--out", f"{RUN_URI}-1", "--batch-size", 9, "--num-workers", 9
        ),
        "node-local output": SubmittedJob(client, *TRAIN_COMMAND, "--out", cluster.workers[0].disk_path / "run"),
        "temporary output": SubmittedJob(client, *TRAIN_COMMAND, "--out", "run", submit_options=upload_options),
        "temporary tracking store": SubmittedJob(
            client, *without_tracking_uri, *TRAIN_COMMAND, "--out", f"{RUN_URI}-2", submit_options=upload_options
        ),
    }
    return {case: job.wait_for_exit(exit_code=1) for case, job in jobs.items()}


@pytest.mark.parametrize(
    ("case", "expected_message"),
    [
        ("too many workers", "the cluster has 2 CPUs"),
        ("node-local output", "cannot access"),
        ("temporary output", "Set --out to an absolute path"),
        ("temporary tracking store", "Set MLFLOW_TRACKING_URI to an absolute path"),
    ],
)
def test_invalid_job_fails_before_workers_start(invalid_job_outputs, case, expected_message):
    assert expected_message in invalid_job_outputs[case]
    assert "Running on" not in invalid_job_outputs[case]


# Training with faults


@dataclass
class FaultyRun:
    """What the `faulty_run` fixture observed."""

    worker_process_counts: list[int]  # For each worker node, before any fault.
    output_after_outages: str
    output_after_worker_faults: str
    saved_step: int  # Of the last complete checkpoint before the job was killed.
    latest_checkpoint_name: str  # After the job was killed.
    latest_checkpoint_content: bytes
    resumed_output: str


def inject_worker_faults(cluster, job):
    """Kill one worker process, suspend another, and then power off a node."""
    (process,) = cluster.workers[1].find_processes("RayTrainWorker")
    process.kill()
    job.wait_for_output(RESTART_MESSAGE, count=1)
    job.wait_for_next_epoch()
    (process,) = cluster.workers[0].find_processes("RayTrainWorker")
    process.suspend()
    job.wait_for_output(RESTART_MESSAGE, count=2)
    job.wait_for_next_epoch()
    cluster.power_off_worker(1)


def kill_during_checkpoint_upload(cluster, job):
    """Kill the driver and the worker in the middle of an upload, and return the last saved step."""
    cluster.storage_proxy.block_checkpoint_uploads = True
    job.wait_until(cluster.storage_proxy.upload_blocked.is_set)
    saved_step = CheckpointStore(StoragePath.parse(RUN_URI)).read_state().step
    driver_processes = cluster.nodes["ray-head"].find_processes("kinoray train")
    for process in driver_processes + cluster.workers[0].find_processes("RayTrainWorker"):
        process.kill()
    cluster.storage_proxy.block_checkpoint_uploads = False
    job.process.wait(timeout=60)
    return saved_step


@pytest.fixture(scope="module")
def faulty_run(cluster, client, remote_dataset):
    """Train through MLflow and storage outages and worker faults, kill the job, and resume it."""
    command = [*TRAIN_COMMAND, "--out", RUN_URI, "--epochs", EPOCH_COUNT, "--log-every", LOG_INTERVAL_STEPS]
    command += ["--num-workers", 2, "--min-workers", 1, "--stall-minutes", 0.4]
    job = SubmittedJob(client, *command)
    job.wait_for_next_epoch()
    worker_process_counts = [len(worker.find_processes("RayTrainWorker")) for worker in cluster.workers]

    for process in cluster.nodes["mlflow"].find_processes("python"):
        process.kill()
    mlflow_restart_time = time.monotonic() + MLFLOW_OUTAGE_SECONDS
    simulate_storage_outage(cluster)
    job.wait_for_next_epoch()
    output_after_outages = job.read_output()

    inject_worker_faults(cluster, job)
    time.sleep(max(0, mlflow_restart_time - time.monotonic()))
    cluster.start_mlflow()
    job.wait_for_output(RESTART_MESSAGE, count=3)
    job.wait_for_output("MLflow is available again")
    output_after_worker_faults = job.read_output()

    saved_step = kill_during_checkpoint_upload(cluster, job)
    checkpoint_directory = StoragePath.parse(f"{RUN_URI}/checkpoints")
    latest_checkpoint_name = checkpoint_directory.list_names()[-1]
    latest_checkpoint_content = (checkpoint_directory / latest_checkpoint_name).read_bytes()

    # An elastic job with 1 to 2 workers would wait until Ray releases the killed job's resource request.
    resumed_output = SubmittedJob(client, *command, "--num-workers", 1).wait_for_exit()
    return FaultyRun(
        worker_process_counts=worker_process_counts,
        output_after_outages=output_after_outages,
        output_after_worker_faults=output_after_worker_faults,
        saved_step=saved_step,
        latest_checkpoint_name=latest_checkpoint_name,
        latest_checkpoint_content=latest_checkpoint_content,
        resumed_output=resumed_output,
    )


@pytest.fixture(scope="module")
def mlflow_run(faulty_run):
    """The only MLflow run of `faulty_run`."""
    mlflow_client = mlflow.MlflowClient()
    experiment_id = mlflow_client.get_experiment_by_name("kinoray").experiment_id
    (run,) = mlflow_client.search_runs([experiment_id], f"params.out = '{RUN_URI}'")
    return run


def test_training_starts_one_worker_on_each_node(faulty_run):
    assert "Running on 2 workers" in faulty_run.output_after_outages
    assert faulty_run.worker_process_counts == [1, 1]


def test_service_outages_do_not_restart_workers(faulty_run):
    assert RESTART_MESSAGE not in faulty_run.output_after_outages


def test_training_scales_down_after_losing_a_node(faulty_run):
    assert f"{RESTART_MESSAGE} on 1 worker" in faulty_run.output_after_worker_faults


def test_interrupted_upload_leaves_the_previous_checkpoint_as_latest(faulty_run):
    assert faulty_run.latest_checkpoint_name == f"step-{faulty_run.saved_step:09}.safetensors"
    assert safetensors.torch.load(faulty_run.latest_checkpoint_content)


def test_killed_job_resumes_from_the_saved_step(faulty_run):
    total_steps = EPOCH_COUNT * STEPS_PER_EPOCH
    assert f"Resuming {RUN_URI} at step {faulty_run.saved_step} of {total_steps}" in faulty_run.resumed_output


def test_every_metric_is_logged_exactly_once(mlflow_run):
    history = mlflow.MlflowClient().get_metric_history(mlflow_run.info.run_id, "train/loss")
    expected_clip_counts = [
        BATCH_SIZE * (STEPS_PER_EPOCH * epoch + step)
        for epoch in range(EPOCH_COUNT)
        for step in (LOG_INTERVAL_STEPS, STEPS_PER_EPOCH)
    ]
    assert Counter(metric.step for metric in history) == Counter(expected_clip_counts)


def test_mlflow_run_is_finished(mlflow_run):
    assert mlflow_run.info.status == "FINISHED"


def test_logged_model_matches_the_run_directory(mlflow_run):
    logged_model = load_model(f"runs:/{mlflow_run.info.run_id}/model")
    torch.testing.assert_close(logged_model.state_dict(), load_model(RUN_URI).state_dict())


# Status


@pytest.fixture(scope="module")
def status(client, remote_dataset):
    return client.run_json("cluster", "status")


@pytest.fixture(scope="module")
def misconfigured_status_output(client):
    """The output of `kinoray cluster status --json` with wrong settings for Ray, MLflow and storage."""
    variables = [
        "AWS_SECRET_ACCESS_KEY=wrong",
        "MLFLOW_TRACKING_URI=http://me:hunter2@mlflow:1",
        "RAY_AUTH_TOKEN=wrong",
    ]
    return client.run("env", *variables, "kinoray", "cluster", "status", "--json").stdout


def test_status_lists_the_cpus_of_alive_nodes(cluster, status):
    assert [node["cpus"] for node in status["nodes"] if node["alive"]] == [0] + [1] * len(cluster.workers)


def test_status_lists_jobs(status):
    assert any("kinoray preprocess" in job["command"] for job in status["jobs"])


@pytest.mark.parametrize("service", ["tracking", "storage"])
def test_status_reports_reachable_service(status, service):
    assert status[service]["answers"]


def test_status_marks_dead_nodes(client, remote_dataset):
    assert "(dead)" in client.run("kinoray", "cluster", "status").stdout


def test_status_reports_a_missing_bucket(client):
    assert not client.run_json("cluster", "status", "--storage", "s3://mistyped")["storage"]["answers"]


def test_status_reports_a_wrong_ray_token(misconfigured_status_output):
    assert not json.loads(misconfigured_status_output)["running"]


@pytest.mark.parametrize("service", ["tracking", "storage"])
def test_status_reports_misconfigured_service(misconfigured_status_output, service):
    assert not json.loads(misconfigured_status_output)[service]["answers"]


def test_status_redacts_passwords(misconfigured_status_output):
    assert "hunter2" not in misconfigured_status_output


# Secrets


def find_leaked_secrets(cluster, contents):
    """Return (variable name, key) for each secret of `cluster` that occurs in a value of the mapping `contents`."""
    return [
        (name, key)
        for name in SECRET_VARIABLES
        for key, content in contents.items()
        if cluster.secrets[name].encode() in content
    ]


def test_mlflow_run_contains_no_secrets(cluster, mlflow_run):
    assert not find_leaked_secrets(cluster, {"run": str(mlflow_run.to_dictionary()).encode()})


def test_node_logs_contain_no_secrets(cluster, remote_dataset):
    logs = {
        path: path.read_bytes()
        for path in cluster.directory.rglob("*")
        # SeaweedFS itself logs its access key ID at startup.
        if path.is_file() and re.search(r"\.(log|out|err|json)", path.name) and path.parent.name != "storage"
    }
    assert len(logs) > 50
    assert not find_leaked_secrets(cluster, logs)


def test_stored_files_contain_no_secrets(cluster, remote_dataset):
    bucket = StoragePath.parse(BUCKET_URI)
    text_files = {
        file.path: (bucket / file.path).read_bytes()
        for file in bucket.walk()
        if file.path.endswith((".json", ".log", ".yaml"))
    }
    assert len(text_files) > 10
    assert not find_leaked_secrets(cluster, text_files)
