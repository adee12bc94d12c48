"""Training a saliency model, and using it with `evaluate`, `predict`, `score` and MLflow."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import av
import cv2
import mlflow
import numpy as np
import pytest

from kinoray.loading import open_model
from kinoray.models.serialization import write_model
from kinoray.storage import StoragePath
from kinoray.tasks.saliency_metrics import METRIC_NAMES
from kinoray.tracking.store import create_client
from kinoray.video.frame_config import FrameConfig
from kinoray.visualization.overlay import overlay_heatmap
from tests.support.media import encode_video, read_image_file, render_moving_spot, write_images
from tests.support.training import make_saliency_config, train_locally, train_with_ray

FRAME_TIMES = [0, 0.1, 0.2, 0.9, 1.0, 1.1]


@pytest.fixture(scope="module")
def run_directory(gaze_dataset, tmp_path_factory):
    """A run that has learned to follow the moving spot."""
    directory = tmp_path_factory.mktemp("saliency")
    train_locally(
        make_saliency_config(gaze_dataset, directory, steps_per_epoch=60, batch_size=4, lr=0.004, decoder="late")
    )
    return directory


# Evaluation


@pytest.fixture(scope="module")
def evaluation(run_directory, gaze_dataset, run_json):
    return run_json("evaluate", run_directory, "--data", gaze_dataset.directory.uri, "--precision", "fp32")


@pytest.fixture(scope="module")
def predictions(run_directory, gaze_video_directory, run_json, tmp_path_factory):
    """The predictions for the validation videos a.mp4 and b.mp4."""
    out = tmp_path_factory.mktemp("predictions")
    results = run_json("predict", run_directory, gaze_video_directory / "val", "--out", out, "--precision", "fp32")
    return SimpleNamespace(directory=out, results=results)


def test_evaluate_scores_every_validation_frame(evaluation):
    assert (evaluation["videos"], evaluation["frames"]) == (2, 23)


def test_trained_model_beats_the_center_prior(evaluation):
    assert evaluation["cc"] > 0.4
    assert evaluation["centre_gaussian"]["cc"] < 0.15


def test_validation_matches_evaluate(run_directory, evaluation):
    validation = json.loads((run_directory / "validation.json").read_text())
    for name in METRIC_NAMES:
        assert validation[name] == pytest.approx(evaluation[name], abs=5e-3), name


def test_scoring_the_predictions_matches_evaluate(predictions, evaluation, gaze_dataset, run_json):
    scores = run_json("score", predictions.directory, gaze_dataset.directory.uri)
    for name in METRIC_NAMES:
        assert scores[name] == pytest.approx(evaluation[name], abs=1e-6), name


def test_score_accepts_the_directory_of_one_video(predictions, gaze_dataset, run_json):
    assert run_json("score", predictions.directory / "b", gaze_dataset.directory.uri)["frames"] == 3


# Predicted maps


def test_predict_writes_one_png_per_frame(predictions):
    assert [result["frames"] for result in predictions.results] == [20, 3]
    assert sorted(path.name for path in (predictions.directory / "b").iterdir()) == ["0001.png", "0002.png", "0003.png"]


def test_predicted_map_has_the_video_size_and_full_range(predictions):
    saliency_map = read_image_file(predictions.directory / "b/0001.png")
    assert (saliency_map.shape, saliency_map.max()) == ((48, 80), 255)


@pytest.fixture
def predict_maps(run_json, tmp_path):
    """Return a function that predicts one video into `tmp_path / "out"`, and returns all maps in its directory."""

    def predict(model, video, *arguments):
        (result,) = run_json("predict", model, video, "--out", tmp_path / "out", "--precision", "fp32", *arguments)
        paths = sorted((tmp_path / "out" / result["maps"]).iterdir())
        assert len(paths) == result["frames"]
        return [read_image_file(path) for path in paths]

    return predict


def write_spot_video(path, frame_count):
    frames, _ = render_moving_spot(frame_count)
    return encode_video(path, frames)


def test_single_frame_video_gets_a_map(run_directory, predict_maps, tmp_path):
    assert len(predict_maps(run_directory, write_spot_video(tmp_path / "video.mp4", 1))) == 1


def test_image_sequence_gets_one_map_per_image(run_directory, predict_maps, tmp_path):
    frames, _ = render_moving_spot(11)
    write_images(tmp_path / "input/sequence", frames)
    assert len(predict_maps(run_directory, tmp_path / "input/sequence", "--no-overlay")) == 11


def test_stride_computes_every_nth_and_the_last_map_exactly(run_directory, predict_maps, tmp_path):
    video = write_spot_video(tmp_path / "video.mp4", 11)
    exact_maps = predict_maps(run_directory, video)
    strided_maps = predict_maps(run_directory, video, "--stride", 4)
    assert len(strided_maps) == 11
    assert [index for index in range(11) if np.array_equal(exact_maps[index], strided_maps[index])] == [0, 4, 8, 10]


@pytest.mark.parametrize("fps", [3, 24])
def test_model_with_another_frame_rate_predicts_every_source_frame(run_directory, predict_maps, tmp_path, fps):
    model = open_model(str(run_directory))
    model.metadata = replace(model.metadata, frame_config=FrameConfig(fps=fps))
    write_model(StoragePath.parse(tmp_path / "model"), model)
    assert len(predict_maps(tmp_path / "model", write_spot_video(tmp_path / "video.mp4", 11))) == 11


def test_predicting_a_shortened_video_deletes_stale_maps(run_directory, predict_maps, tmp_path):
    assert len(predict_maps(run_directory, write_spot_video(tmp_path / "video.mp4", 3))) == 3
    assert len(predict_maps(run_directory, write_spot_video(tmp_path / "video.mp4", 1))) == 1


# The overlay video


@pytest.fixture(scope="module")
def overlay(run_directory, run_json, tmp_path_factory):
    """The prediction for a lossless video with odd dimensions and a variable frame rate."""
    directory = tmp_path_factory.mktemp("overlay")
    source_frames, _ = render_moving_spot(6, height=47, width=79)
    video = encode_video(directory / "odd size.mkv", source_frames, "ffv1", "yuv444p", timestamps=FRAME_TIMES)
    (result,) = run_json("predict", run_directory, video, "--out", directory / "out")
    with av.open(result["overlay"]) as container:
        frames = list(container.decode(video=0))
        codec = container.streams.video[0].cctx
        return SimpleNamespace(
            path=directory / "out/odd size-overlay.mp4",
            map_directory=directory / "out/odd size",
            source_frames=source_frames,
            frames=frames,
            format=(codec.name, codec.pix_fmt, codec.width, codec.height),
        )


def test_maps_keep_odd_dimensions(overlay):
    assert read_image_file(overlay.map_directory / "0006.png").shape == (47, 79)


def test_overlay_is_h264_with_even_dimensions(overlay):
    assert overlay.format == ("h264", "yuv420p", 80, 48)


def test_overlay_keeps_the_frame_times(overlay):
    assert [frame.time for frame in overlay.frames] == pytest.approx(FRAME_TIMES)


def test_overlay_has_its_index_first_for_streaming(overlay):
    content = overlay.path.read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")


def test_overlay_shows_the_predicted_map(overlay):
    source_frame = overlay.source_frames[3]
    expected = overlay_heatmap(source_frame, read_image_file(overlay.map_directory / "0004.png"))
    decoded = overlay.frames[3].to_ndarray(format="rgb24")[:47, :79].astype(float)

    def compute_distance(image):
        return np.abs(cv2.blur(decoded - image, (5, 5))).mean()  # The codec loses fine color detail.

    assert compute_distance(expected) < 4 < compute_distance(source_frame)


# User errors


@pytest.fixture
def image_directory(tmp_path):
    """A directory that contains the image sequence "a"."""
    frames, _ = render_moving_spot(2)
    write_images(tmp_path / "images/a", frames)
    return tmp_path / "images"


def test_output_directory_with_other_files_is_rejected(
    run_directory, gaze_video_directory, image_directory, run_user_error
):
    message = run_user_error("predict", run_directory, gaze_video_directory / "val/a.mp4", "--out", image_directory)
    assert "contains other files" in message


def test_output_directory_that_contains_the_input_is_rejected(run_directory, image_directory, run_user_error):
    message = run_user_error("predict", run_directory, image_directory / "a", "--out", image_directory)
    assert "contains the input" in message


def test_unreadable_video_does_not_stop_the_others(run_directory, gaze_video_directory, run_user_error, tmp_path):
    (tmp_path / "corrupt.mp4").write_text("not a video")
    videos = [tmp_path / "corrupt.mp4", gaze_video_directory / "val/b.mp4"]
    assert "Cannot read 1 video" in run_user_error("predict", run_directory, *videos, "--out", tmp_path / "out")
    assert (tmp_path / "out/b/0003.png").exists()


def test_maps_of_another_video_are_not_overwritten(
    run_directory, predictions, gaze_video_directory, run_user_error, tmp_path
):
    video = shutil.copy(gaze_video_directory / "val/a.mp4", tmp_path / "b.mp4")
    message = run_user_error("predict", run_directory, video, "--out", predictions.directory)
    assert f"contains the predictions for {gaze_video_directory}/val/b.mp4" in message


def test_stride_is_rejected_for_a_classifier(trained_model_directory, gaze_video_directory, run_user_error):
    message = run_user_error("predict", trained_model_directory, gaze_video_directory / "val/b.mp4", "--stride", 2)
    assert "--stride applies only to saliency" in message


def test_full_res_is_rejected_for_a_saliency_model(run_directory, gaze_dataset, run_user_error):
    message = run_user_error("evaluate", run_directory, "--data", gaze_dataset.directory.uri, "--full-res")
    assert "--full-res applies only to classifiers" in message


def test_saliency_model_is_rejected_in_an_ensemble(run_directory, trained_model_directory, dataset, run_user_error):
    message = run_user_error("evaluate", trained_model_directory, run_directory, "--data", dataset.directory.uri)
    assert "is a saliency model" in message


def test_evaluate_rejects_a_dataset_without_gaze(run_directory, dataset, run_user_error):
    assert "has no gaze" in run_user_error("evaluate", run_directory, "--data", dataset.directory.uri)


def test_train_rejects_a_dataset_without_gaze(dataset, run_user_error, tmp_path):
    assert "has no gaze" in run_user_error("train saliency", "--data", dataset.directory.uri, "--out", tmp_path)


# Ray Train and MLflow


@pytest.fixture(scope="module")
def two_worker_run(run_directory, gaze_dataset, tmp_path_factory):
    """Two epochs of fine-tuning on two Ray Train workers."""
    directory = tmp_path_factory.mktemp("two_workers")
    config = make_saliency_config(
        gaze_dataset,
        directory,
        tune_from=str(run_directory),
        decoder="late",
        epochs=2,
        batch_size=3,
        lr=1e-5,
        val_clips=7,
        num_workers=2,
    )
    return SimpleNamespace(config=config, directory=directory, summary=train_with_ray(config))


def test_two_workers_match_one_worker(two_worker_run, tmp_path):
    _, expected_state = train_locally(replace(two_worker_run.config, out=str(tmp_path), num_workers=None))
    assert two_worker_run.summary.last == pytest.approx(expected_state.last, rel=0.03)


def test_saliency_metrics_are_logged(two_worker_run):
    metrics = create_client().get_run(two_worker_run.summary.mlflow_run).data.metrics
    assert set(metrics) >= {"train/loss", "val/loss", "val/cc", "val/nss"}


def test_preview_of_each_epoch_is_logged(two_worker_run):
    artifacts = create_client().list_artifacts(two_worker_run.summary.mlflow_run, "pictures")
    assert [artifact.path for artifact in artifacts] == ["pictures/epoch-0001.png", "pictures/epoch-0002.png"]


def test_preview_has_six_rows_of_three_panels(two_worker_run):
    assert read_image_file(two_worker_run.directory / "pictures/epoch-0002.png").shape == (6 * 192, 3 * 320, 3)


def test_logged_model_predicts_maps(two_worker_run, gaze_video_directory):
    mlflow.set_tracking_uri(create_client().tracking_uri)
    model = mlflow.pyfunc.load_model(f"runs:/{two_worker_run.summary.mlflow_run}/model")
    assert model.predict({"video": [str(gaze_video_directory / "val/b.mp4")]})["maps"][0].shape == (3, 48, 80)
