from dataclasses import replace

import pytest

from kinoray.errors import UserError
from kinoray.locking import OutputKind, lock_output_directory
from kinoray.tracking.run_record import read_run_record, write_run_record
from kinoray.training.run_directory import open_run
from tests.support.training import make_tsm_config


@pytest.fixture
def started_run(dataset, tmp_path):
    """A run whose directory holds only its record."""
    run = open_run("tsm", make_tsm_config(dataset, tmp_path, head_lr=5))
    with lock_output_directory(run.directory, OutputKind.RUN):
        run.write_record()
    return run


@pytest.fixture
def run_from_older_release(started_run):
    """A run whose record lacks the option `head_lr`, of which 5 is the default."""
    record = read_run_record(started_run.directory)
    del record.settings["head_lr"]
    write_run_record(started_run.directory, record)
    return started_run


def test_runtime_options_may_change_on_resume(started_run):
    config = replace(started_run.config, num_workers=2, accumulate=2, log_every=1)
    assert open_run("tsm", config).key == started_run.key


def test_changed_hyperparameters_are_rejected(started_run):
    with pytest.raises(UserError, match=r"--epochs was 2, now 3; --seed was 0, now 1\."):
        open_run("tsm", replace(started_run.config, epochs=3, seed=1))


def test_different_dataset_is_rejected(started_run, gaze_dataset):
    with pytest.raises(UserError, match="on a different dataset"):
        open_run("tsm", replace(started_run.config, data=gaze_dataset.directory.uri))


def test_different_family_is_rejected(started_run):
    with pytest.raises(UserError, match="holds a tsm run"):
        open_run("saliency", started_run.config)


def test_run_resumes_if_a_newer_option_has_its_default(run_from_older_release):
    assert open_run("tsm", run_from_older_release.config).key == run_from_older_release.key


def test_run_is_rejected_if_a_newer_option_differs_from_its_default(run_from_older_release):
    with pytest.raises(UserError, match="--head-lr was 5, now 2"):
        open_run("tsm", replace(run_from_older_release.config, head_lr=2))


def test_run_is_rejected_if_best_metric_returns_to_its_default(started_run):
    replace(started_run, config=replace(started_run.config, best_metric="loss")).write_record()
    with pytest.raises(UserError, match="--best-metric was loss, now auto"):
        open_run("tsm", started_run.config)
