"""A complete run through Ray Train, and its record in MLflow."""

import io
import shutil
from contextlib import redirect_stderr
from dataclasses import asdict, replace
from types import SimpleNamespace

import mlflow
import pytest
import torch

import kinoray
from kinoray.errors import UserError
from kinoray.tracking.store import create_client
from tests.support.datasets import preprocess
from tests.support.media import encode_video, make_indexed_frames
from tests.support.training import make_tsm_config, read_weights, train_with_ray


@pytest.fixture(scope="module")
def run(ray_cluster, video_directory, tmp_path_factory):
    """A finished run of 2 epochs of 4 steps of 4 clips, on a dataset that the tests may extend."""
    directory = tmp_path_factory.mktemp("finished")
    source = shutil.copytree(video_directory, directory / "videos")
    dataset = preprocess(source, directory / "shards")
    config = make_tsm_config(dataset, directory / "run", log_every=3)
    summary = train_with_ray(config)
    return SimpleNamespace(
        source=source,
        dataset=dataset,
        config=config,
        directory=directory / "run",
        summary=summary,
        id=summary.mlflow_run,
    )


@pytest.fixture(scope="module")
def client(ray_cluster):
    return create_client()


def get_metric_steps(client, run_id, name):
    return [metric.step for metric in client.get_metric_history(run_id, name)]


def test_mlflow_run_is_finished_and_named_after_the_directory(run, client):
    info = client.get_run(run.id).info
    assert (info.status, info.run_name) == ("FINISHED", "run")


def test_options_are_logged_as_parameters(run, client):
    parameters = client.get_run(run.id).data.params
    assert set(parameters) >= set(asdict(run.config)) - {"name", "parent_run", "dry_run", "json"}
    assert parameters["epochs"] == "2"


def test_dataset_version_is_logged(run, client):
    mlflow_run = client.get_run(run.id)
    assert mlflow_run.inputs.dataset_inputs[0].dataset.digest == run.dataset.manifest.digest
    assert mlflow_run.data.params["data_digest"] == run.dataset.manifest.digest


def test_kinoray_version_is_logged(run, client):
    assert client.get_run(run.id).data.tags["kinoray.version"]


@pytest.mark.parametrize("name", ["train/loss", "train/top1", "lr", "clips_per_second", "data_wait"])
def test_training_metrics_are_logged_against_the_clip_count(run, client, name):
    assert get_metric_steps(client, run.id, name) == [12, 16, 28, 32]


def test_validation_metrics_are_logged_after_each_epoch(run, client):
    assert get_metric_steps(client, run.id, "val/top5") == [16, 32]


def test_best_metrics_are_logged(run, client):
    assert client.get_run(run.id).data.metrics["best/top1"] == run.summary.best["top1"]


def test_validation_plots_are_logged(run, client):
    paths = {artifact.path for artifact in client.list_artifacts(run.id)}
    assert paths >= {"confusion.png", "classes.png", "mistakes.png", "precision_recall.png", "calibration.png"}


def test_best_model_is_logged_and_loads_in_eval_mode(run):
    model = kinoray.load_model(f"runs:/{run.id}/model")
    torch.testing.assert_close(model.state_dict(), read_weights(run.directory, "best"))
    assert not model.training


def test_logged_model_has_the_fingerprints_of_its_training_videos(run):
    assert len(kinoray.load_model(f"runs:/{run.id}/model").metadata.training_videos.fingerprints) == 16


def test_summary_has_the_interval_of_the_best_validation(run):
    low, high = run.summary.validation["best"]["top1_ci"]
    assert low <= run.summary.best["top1"] <= high


@pytest.fixture(scope="module")
def registered_model_uri(run, client):
    mlflow.set_tracking_uri(client.tracking_uri)
    mlflow.register_model(f"runs:/{run.id}/model", "directions")
    return "models:/directions/1"


def test_registered_model_predicts_like_the_run(run, registered_model_uri, video_directory):
    video = str(video_directory / "val/up/000.mp4")
    model = mlflow.pyfunc.load_model(registered_model_uri)
    assert model.metadata.signature.inputs.input_names() == ["video"]
    (row,) = model.predict({"video": [video]}).to_dict("records")
    assert row["scores"] == kinoray.Predictor(run.directory).scores(video)
    assert row["scores"][row["label"]] == row["score"]


@pytest.fixture(scope="module")
def evaluation(run, registered_model_uri, run_json):
    """Evaluate the run in three ways, and return the result of the first."""
    data = run.dataset.directory.uri
    result = run_json("evaluate", run.directory, "--data", data, "--precision", "fp32")
    run_json("evaluate", registered_model_uri, "--data", data, "--twice-sample")
    run_json("evaluate", run.directory / "last", "--data", data)
    return result


def test_evaluate_reproduces_the_best_validation(run, evaluation):
    assert evaluation["top1"] == run.summary.best["top1"]


def test_evaluations_are_logged_under_their_test_protocol(run, evaluation, client):
    metrics = client.get_run(run.id).data.metrics
    assert {name for name in metrics if name.startswith("eval/") and name.endswith("top1")} == {
        "eval/val/sparse_1-crop_fp32/top1",
        "eval/val/twice_1-crop/top1",
        "eval/val/last_sparse_1-crop/top1",
    }
    assert metrics["eval/val/sparse_1-crop_fp32/top1"] == run.summary.best["top1"]
    assert metrics["eval/val/sparse_1-crop_fp32/top1_ci_high"] == run.summary.validation["best"]["top1_ci"][1]


def test_evaluation_files_are_logged(run, evaluation, client):
    assert len(client.list_artifacts(run.id, "eval/val/twice_1-crop")) == 10


@pytest.fixture(scope="module")
def repeated_run(run, evaluation):
    """The same command with other runtime options, after the dataset has grown. The evaluations must precede that."""
    encode_video(run.source / "train/up/new.mp4", make_indexed_frames(3))
    preprocess(run.source, run.dataset.directory.uri)
    with redirect_stderr(io.StringIO()) as stderr:
        summary = train_with_ray(replace(run.config, num_workers=2, accumulate=2, log_every=1))
    return SimpleNamespace(summary=summary, stderr=stderr.getvalue())


def test_repeating_a_finished_run_returns_the_same_summary(run, repeated_run):
    assert repeated_run.summary == run.summary


def test_repeating_a_finished_run_logs_nothing_twice(run, repeated_run, client):
    assert len(get_metric_steps(client, run.id, "lr")) == 4
    assert len(client.get_run(run.id).outputs.model_outputs) == 1


def test_run_warns_that_the_dataset_has_changed(repeated_run):
    assert "continues on the version that it started with" in repeated_run.stderr


def test_directory_with_other_files_is_rejected(run):
    with pytest.raises(UserError, match="not a kinoray run"):
        train_with_ray(make_tsm_config(run.dataset, run.source))
