"""Data-parallel training on Ray Train workers."""

import subprocess
import sys

import pytest
import torch

from kinoray.errors import UserError
from tests.support.training import make_tsm_config, read_weights, train_locally, train_with_ray


def test_two_workers_match_one_worker(dataset, trained_model_directory, tmp_path):
    options = {
        "tune_from": trained_model_directory,
        "batch_norm": "frozen",
        "dropout": 0,
        "flip": True,
        "batch_size": 5,  # The partitions have 2 and 3 clips.
        "epochs": 1,  # Over more steps, a rounding error that flips one ReLU grows past the tolerance.
    }
    _, expected_state = train_locally(make_tsm_config(dataset, tmp_path / "one", **options))
    summary = train_with_ray(make_tsm_config(dataset, tmp_path / "two", num_workers=2, accumulate=2, **options))
    torch.testing.assert_close(read_weights(tmp_path / "two"), read_weights(tmp_path / "one"), atol=1e-5, rtol=0)
    assert summary.last == pytest.approx(expected_state.last, abs=1e-5)


def test_three_workers_with_sync_batch_norm_match_one_worker(dataset, tmp_path):
    options = {"dropout": 0, "batch_size": 8, "epochs": 1}  # Neither 8 clips nor 4 validation videos divide by 3.
    _, expected_state = train_locally(make_tsm_config(dataset, tmp_path / "one", **options))
    summary = train_with_ray(make_tsm_config(dataset, tmp_path / "three", num_workers=3, sync_bn=True, **options))
    torch.testing.assert_close(read_weights(tmp_path / "three"), read_weights(tmp_path / "one"), atol=1e-5, rtol=1e-5)
    assert summary.last == pytest.approx(expected_state.last, abs=1e-5)


def test_user_error_in_a_worker_reaches_the_driver(dataset, tmp_path):
    with pytest.raises(UserError, match=r"^The (loss is|weights are) not finite"):
        train_with_ray(make_tsm_config(dataset, tmp_path, lr=1e18, clip_gradient=None))
    assert not (tmp_path / "checkpoints").exists()


def test_worker_module_does_not_import_torch():
    """Ray Train's controller process imports this module, and would start seconds later."""
    program = "import sys, kinoray.training.worker; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
