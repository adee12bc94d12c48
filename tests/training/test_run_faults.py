"""`kinoray train` as a subprocess that is interrupted and killed."""

import json
import sqlite3
from contextlib import closing, suppress

import psutil
import pytest
import torch

from tests.support.shell import wait_until
from tests.support.training import TINY_TSM_ARGUMENTS, read_weights

pytestmark = pytest.mark.faults

EPOCHS = 20  # enough that the run outlasts Ctrl-C, which takes effect after a few more steps
STEPS_PER_EPOCH = 4
TOTAL_STEPS = EPOCHS * STEPS_PER_EPOCH


def get_train_arguments(dataset, out):
    """Return the options of a run on two workers that logs and saves a checkpoint after every step."""
    return [
        *TINY_TSM_ARGUMENTS,
        *("--data", dataset.directory.uri),
        *("--out", out),
        *("--epochs", EPOCHS),
        *("--num-workers", 2),
        *("--log-every", 1),
        *("--checkpoint-minutes", 0),
    ]


def get_checkpoint_step(run_directory):
    paths = run_directory.glob("checkpoints/step-*.safetensors")
    return max((int(path.stem.removeprefix("step-")) for path in paths), default=0)


def find_workers(driver):
    workers = []
    for process in driver.children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # Ray ends idle processes at any time.
            if process.name().startswith("ray::RayTrainWor"):
                workers.append(process)
    return workers


def count_logged_points(database_path, metric_name):
    """Return the number of points of `metric_name` in each run of the MLflow store at `database_path`."""
    with closing(sqlite3.connect(database_path)) as database:
        rows = database.execute("SELECT count(*) FROM metrics WHERE key = ? GROUP BY run_uuid", [metric_name])
        return [count for (count,) in rows]


def test_run_resumes_bit_exactly_after_ctrl_c_and_sigkill(shell, dataset, run_json, tmp_path_factory):
    run_directory = shell.directory / "killed"
    arguments = get_train_arguments(dataset, "killed")
    driver = shell.start("kinoray", "train", "tsm", *arguments)
    wait_until(lambda: get_checkpoint_step(run_directory) > 0)
    shell.interrupt(driver)
    interrupted_step = get_checkpoint_step(run_directory)

    driver = shell.start("kinoray", "train", "tsm", *arguments)
    wait_until(lambda: get_checkpoint_step(run_directory) > interrupted_step)
    workers = find_workers(driver)
    assert len(workers) == 2

    # The workers are suspended early in an epoch, so that the run cannot finish before it is killed.
    wait_until(lambda: get_checkpoint_step(run_directory) % STEPS_PER_EPOCH == 1)
    for worker in workers:
        worker.suspend()
    addresses = {address.ip.removeprefix("::ffff:") for address in shell.list_listening_addresses()}
    assert addresses in ({"127.0.0.1"}, {"127.0.0.1", "::1"})
    shell.kill(driver)
    killed_step = get_checkpoint_step(run_directory)
    assert killed_step < TOTAL_STEPS

    resumed = shell.run("kinoray", "train", "tsm", *arguments, "--json")
    assert f"at step {killed_step} of {TOTAL_STEPS}" in resumed.stderr
    assert not shell.list_processes()
    assert {path.name for path in shell.directory.iterdir()} == {"killed", "runs"}
    assert count_logged_points(shell.directory / "runs/mlflow.db", "lr") == [TOTAL_STEPS]

    # The reference runs in this process, whose Ray instance is already running.
    reference_directory = tmp_path_factory.mktemp("reference")
    reference = run_json("train tsm", *get_train_arguments(dataset, reference_directory))
    torch.testing.assert_close(read_weights(run_directory), read_weights(reference_directory), atol=0, rtol=0)
    assert json.loads(resumed.stdout)["best"] == reference["best"]
