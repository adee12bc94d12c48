import io
import json
import os
from contextlib import redirect_stdout
from pathlib import Path

import pytest
from hypothesis import settings

# The fixtures import kinoray when they run, so that a test of one package does not import all the others.

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # these tests count CPU workers, and compare numbers exactly
settings.register_profile("kinoray", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("kinoray")

import tests.support.shell  # noqa: E402  (records the environment before a command in this process changes it)


@pytest.fixture(scope="session")
def ray_cluster(tmp_path_factory):
    """A private Ray instance and MLflow store for the commands that run in this process."""
    from kinoray.cluster.session import open_ray_session

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ADDRESS", "local")
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db")
        with open_ray_session():
            yield


@pytest.fixture(scope="session")
def video_directory(tmp_path_factory):
    """Four directions of motion: 16 videos in train/ and 4 in val/, each of 12 frames at 48×48."""
    from kinoray.video.synthetic import render_videos

    directory = tmp_path_factory.mktemp("videos")
    render_videos(directory, {"train": 4, "val": 1}, 48, 12)
    return directory


@pytest.fixture(scope="session")
def dataset(ray_cluster, video_directory, tmp_path_factory):
    """The videos of `video_directory`, with optical flow."""
    from tests.support.datasets import preprocess

    return preprocess(video_directory, tmp_path_factory.mktemp("shards"), flow="dis")


@pytest.fixture(scope="session")
def gaze_video_directory(tmp_path_factory):
    """Videos of a moving spot, and the fixations of one viewer who follows it."""
    from tests.support.media import render_gaze_videos

    frame_counts = {f"train/{index}.mp4": 30 for index in range(6)} | {"val/a.mp4": 20, "val/b.mp4": 3}
    return render_gaze_videos(tmp_path_factory.mktemp("gaze_videos"), frame_counts)


@pytest.fixture(scope="session")
def gaze_dataset(ray_cluster, gaze_video_directory, tmp_path_factory):
    from tests.support.datasets import preprocess

    return preprocess(gaze_video_directory, tmp_path_factory.mktemp("gaze"))


@pytest.fixture(scope="session")
def trained_model_directory(dataset, tmp_path_factory):
    """A TSM model that has trained for long enough that its BatchNorm layers have statistics."""
    from tests.support.training import make_tsm_config, train_locally

    run_directory = tmp_path_factory.mktemp("trained")
    train_locally(make_tsm_config(dataset, run_directory, epochs=6, lr=0.05))
    return str(run_directory / "last")


@pytest.fixture(scope="session")
def run_json():
    """Run a command such as "train tsm" in this process with --json, and return the parsed output."""
    from kinoray.cli.main import main

    def run(command, *arguments):
        with redirect_stdout(io.StringIO()) as output:
            main([*command.split(), *map(str, arguments), "--json"])
        return json.loads(output.getvalue())

    return run


@pytest.fixture
def run_user_error(capsys):
    """Run a command in this process, check that it exits with code 2, and return its stderr."""
    from kinoray.cli.main import main

    def run(command, *arguments):
        with pytest.raises(SystemExit, match=r"^2$"):
            main([*command.split(), *map(str, arguments)])
        return capsys.readouterr().err

    return run


@pytest.fixture
def shell(tmp_path):
    with tests.support.shell.Shell(tmp_path) as shell:
        yield shell


@pytest.fixture(scope="session")
def real_data_directory():
    if not os.environ.get("KINORAY_TEST_DATA"):
        pytest.skip("KINORAY_TEST_DATA does not name a directory of real videos")
    return Path(os.environ["KINORAY_TEST_DATA"]).resolve()
