import csv

import numpy as np
import pytest

from kinoray.models.serialization import write_model
from kinoray.storage import StoragePath
from tests.support.models import create_two_stream_model
from tests.support.training import make_saliency_config, make_tsm_config, train_locally


@pytest.fixture(scope="session")
def online_model_directory(dataset, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("online")
    train_locally(make_tsm_config(dataset, run_directory, online=True, epochs=4, lr=0.05))
    return run_directory


@pytest.fixture(scope="session")
def saliency_model_directory(gaze_dataset, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("saliency")
    train_locally(make_saliency_config(gaze_dataset, run_directory, val_clips=2))
    return run_directory


@pytest.fixture(scope="session")
def two_stream_model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("two_stream")
    write_model(StoragePath.parse(directory), create_two_stream_model())
    return directory


@pytest.fixture(scope="module", params=["tsm", "two_stream"])
def classifier_directory(request):
    """A model of each classifier family."""
    fixture_names = {"tsm": "trained_model_directory", "two_stream": "two_stream_model_directory"}
    return request.getfixturevalue(fixture_names[request.param])


@pytest.fixture(scope="session")
def video_path(video_directory):
    """The last of the four validation videos, whose class is "up"."""
    return video_directory / "val/up/000.mp4"


@pytest.fixture(scope="session")
def predict(run_json):
    """Run `kinoray predict` in float32, and return its JSON output."""
    return lambda *arguments: run_json("predict", *arguments, "--precision", "fp32")


@pytest.fixture(scope="session")
def evaluate(run_json):
    """Run `kinoray evaluate` in float32, and return its JSON output."""
    return lambda *arguments: run_json("evaluate", *arguments, "--precision", "fp32")


@pytest.fixture(scope="session")
def evaluate_probabilities(evaluate, tmp_path_factory):
    """Run `kinoray evaluate`, and return the probabilities in its scores.csv by video id."""

    def run(*arguments):
        output_directory = tmp_path_factory.mktemp("evaluation")
        evaluate(*arguments, "--out", output_directory)
        _, *rows = csv.reader((output_directory / "scores.csv").read_text().splitlines())
        return {row[0]: np.array(row[3:], float) for row in rows}

    return run
