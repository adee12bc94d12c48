"""`kinoray predict` as a whole: local and Ray execution, option checks, and agreement with `evaluate`."""

import io
import shutil
from contextlib import redirect_stderr
from types import SimpleNamespace

import numpy as np
import pytest
from pyarrow import parquet

from kinoray.cli.main import main
from kinoray.inference.prediction import in_memory_video, job
from kinoray.video.synthetic import write_video
from tests.support.datasets import preprocess
from tests.support.media import make_texture
from tests.support.training import make_tsm_config, train_locally

# Options for training and for preprocessing, which together cover every way to sample frames and compute flow.
PIPELINE_VARIANTS = {
    "resampled-rgb": ({}, {"short_side": 40, "fps": 10, "sampling": "sparse", "num_segments": 4}),
    "dense-rgb-diff": ({"modality": "RGBDiff", "sampling": "dense"}, {"jpeg_quality": 50}),
    "dis-flow": ({"modality": "Flow"}, {"flow": "dis"}),
    "resampled-tvl1-flow": ({"modality": "Flow"}, {"flow": "tvl1", "short_side": 24, "fps": 12}),
}


@pytest.fixture(scope="module")
def ray_job(ray_cluster, trained_model_directory, video_directory, predict, tmp_path_factory):
    """The local results for four videos, and the output of a Ray job on those and one corrupt video."""
    directory = tmp_path_factory.mktemp("ray_job")
    shutil.copytree(video_directory / "val", directory / "videos")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        local_results = predict(trained_model_directory, "videos")
        (directory / "videos/left/corrupt.mp4").write_text("not a video")

        patch.setattr(job, "MIN_VIDEOS_FOR_RAY", 5)
        patch.setattr(in_memory_video, "_decoder_process", None)  # local execution would now fail
        options = ["--out", "scores.parquet", "--embeddings", "--precision", "fp32"]
        with redirect_stderr(io.StringIO()) as stderr, pytest.raises(SystemExit) as exit_info:
            main(["predict", trained_model_directory, "videos", *options])
    return SimpleNamespace(
        local_results=local_results,
        exit_code=exit_info.value.code,
        stderr=stderr.getvalue(),
        rows=parquet.read_table(directory / "scores.parquet").to_pylist(),
        embeddings=parquet.read_table(directory / "scores/embeddings.parquet"),
    )


def test_ray_job_matches_local_results_in_input_order(ray_job):
    rows = [row for row in ray_job.rows if row["error"] is None]
    assert len(rows) == 4
    for row, expected in zip(rows, ray_job.local_results, strict=True):
        assert (row["video"], row["label"]) == (expected["video"], expected["label"])
        assert {name: row[name] for name in expected["scores"]} == pytest.approx(expected["scores"], abs=1e-6)


def test_ray_job_reports_unreadable_video_and_exits_with_code_2(ray_job):
    assert ray_job.exit_code == 2
    assert "Cannot read 1 video: videos/left/corrupt.mp4" in ray_job.stderr


def test_unreadable_video_has_row_with_only_its_error(ray_job):
    cells = {name: value for name, value in ray_job.rows[2].items() if value is not None}
    assert cells.keys() == {"video", "error"}
    assert cells["video"] == "videos/left/corrupt.mp4"
    assert cells["error"].startswith("it is not a video file")


def test_ray_job_writes_embeddings_of_readable_videos(ray_job):
    assert ray_job.embeddings["video"].to_pylist() == [result["video"] for result in ray_job.local_results]


@pytest.fixture(scope="module", params=PIPELINE_VARIANTS)
def trained_variant(request, ray_cluster, video_directory, evaluate_probabilities, tmp_path_factory):
    """A model, its videos, its dataset, and the probabilities that `evaluate` gives for the validation videos."""
    train_options, preprocess_options = PIPELINE_VARIANTS[request.param]
    directory = tmp_path_factory.mktemp("variant")
    source = shutil.copytree(video_directory, directory / "videos")
    write_video(source / "val/up/one frame.mp4", [make_texture(64, 40)])
    dataset = preprocess(source, directory / "shards", **preprocess_options)
    train_locally(make_tsm_config(dataset, directory / "run", epochs=4, lr=0.05, **train_options))
    model = directory / "run/last"
    probabilities = evaluate_probabilities(model, "--data", dataset.directory.uri)
    assert len(probabilities) == 5
    assert np.std(list(probabilities.values()), axis=0).max() > 1e-4  # constant outputs would agree trivially
    return SimpleNamespace(model=model, source=source, dataset=dataset, probabilities=probabilities)


def test_predict_on_video_files_matches_evaluate(trained_variant, predict):
    expected = trained_variant.probabilities
    results = predict(trained_variant.model, trained_variant.source / "val")
    assert [result["video"] for result in results] == [str(trained_variant.source / name) for name in expected]
    actual = [list(result["scores"].values()) for result in results]
    np.testing.assert_allclose(actual, list(expected.values()), atol=1e-6)


def test_predict_on_dataset_matches_evaluate(trained_variant, predict):
    expected = trained_variant.probabilities
    results = predict(trained_variant.model, trained_variant.dataset.directory.uri)
    actual = {result["video"]: list(result["scores"].values()) for result in results}
    np.testing.assert_allclose([actual[name] for name in expected], list(expected.values()), atol=1e-6)


@pytest.mark.parametrize(
    ("model_fixture", "options", "message"),
    [
        ("trained_model_directory", ["--window", 0], "--window must be at least 0.01"),
        ("trained_model_directory", ["--window", "nan"], "--window must be at least 0.01"),
        ("trained_model_directory", ["--window", 1e9], "at most 600"),
        ("trained_model_directory", ["--captions"], "--captions requires --window"),
        ("trained_model_directory", ["--window", 1, "--explain"], "--explain applies only to whole videos"),
        ("trained_model_directory", ["--stride", 2], "--stride applies only to saliency models"),
        ("saliency_model_directory", ["--explain"], "--explain applies only to classifiers"),
    ],
)
def test_invalid_options_are_rejected_before_any_output(
    request, model_fixture, options, message, video_path, run_user_error, tmp_path, monkeypatch
):
    model = request.getfixturevalue(model_fixture)
    monkeypatch.chdir(tmp_path)
    assert message in run_user_error("predict", model, video_path, *options)
    assert not list(tmp_path.iterdir())


def test_directory_without_model_is_rejected(video_path, run_user_error, tmp_path):
    assert "There is no model at" in run_user_error("predict", tmp_path, video_path)


def test_local_job_reports_why_video_is_unreadable(trained_model_directory, run_user_error, tmp_path):
    (tmp_path / "corrupt.mp4").write_text("not a video")
    stderr = run_user_error("predict", trained_model_directory, tmp_path / "corrupt.mp4")
    assert "corrupt.mp4 (it is not a video file" in stderr
