"""Training all three stages of a two-stream model through Ray, and using the result."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from kinoray import load_model
from kinoray.models.two_stream.model import TwoStream
from kinoray.tracking.store import create_client
from tests.support.models import make_fusion_config
from tests.support.training import create_job, read_weights, train_locally, train_with_ray

TEMPORAL_WEIGHTS = "temporal/last/model.safetensors"


def raise_keyboard_interrupt(*arguments):
    raise KeyboardInterrupt


@pytest.fixture(scope="module")
def interrupted_run(dataset, tmp_path_factory):
    """The config of a run that was interrupted before its fusion stage, and the mtime of its temporal stream."""
    config = make_fusion_config(dataset, tmp_path_factory.mktemp("fusion"), epochs=8, fusion_epochs=2, lr=0.02)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TwoStream, "from_streams", raise_keyboard_interrupt)
        train_with_ray(config)
    return config, Path(config.out, TEMPORAL_WEIGHTS).stat().st_mtime_ns


@pytest.fixture(scope="module")
def summary(interrupted_run):
    """The summary of that run, after the same command has finished it."""
    config, _ = interrupted_run
    return train_with_ray(config)


@pytest.fixture(scope="module")
def evaluate_scores(run_json, dataset, tmp_path_factory):
    """Run `kinoray evaluate`, and return the scores (videos, classes) and the path of scores.csv."""

    def evaluate(*arguments):
        output_directory = tmp_path_factory.mktemp("evaluation")
        run_json(
            "evaluate", *arguments, "--data", dataset.directory.uri, "--precision", "fp32", "--out", output_directory
        )
        _, *rows = csv.reader((output_directory / "scores.csv").read_text().splitlines())
        return np.array([row[3:] for row in rows], float), output_directory / "scores.csv"

    return evaluate


@pytest.fixture(scope="module")
def default_evaluation(summary, evaluate_scores):
    return evaluate_scores(summary.run)


def test_resuming_keeps_the_finished_stages(interrupted_run, summary):
    _, modified_ns = interrupted_run
    assert Path(summary.run, TEMPORAL_WEIGHTS).stat().st_mtime_ns == modified_ns


def test_summary_includes_the_stream_stages(summary):
    assert summary.to_json()["temporal"]["last"]["epoch"] == 8


def test_stages_are_nested_in_one_finished_mlflow_run(summary):
    client = create_client()
    parent = client.get_run(summary.mlflow_run)
    children = client.search_runs([parent.info.experiment_id], f"tags.mlflow.parentRunId = '{summary.mlflow_run}'")
    assert sorted(child.info.run_name for child in children) == ["fusion", "spatial", "temporal"]
    assert {run.info.status for run in (parent, *children)} == {"FINISHED"}


def test_parent_mlflow_run_has_the_metrics_of_the_fusion(summary):
    assert create_client().get_run(summary.mlflow_run).data.metrics["val/top1"] == summary.last["top1"]


def test_parent_mlflow_run_has_the_best_fused_model(summary):
    logged_model = load_model(f"runs:/{summary.mlflow_run}/model")
    torch.testing.assert_close(logged_model.state_dict(), read_weights(summary.run, "best"))


def test_fusion_stage_changes_only_the_head_of_a_tower(summary):
    fused_weights = read_weights(summary.run, "best")
    for key, tensor in read_weights(summary.stages["temporal"].run, "best").items():
        assert torch.equal(tensor, fused_weights[key]) != ("fc8" in key), key


def test_average_of_reused_streams_is_only_validated(summary, dataset, tmp_path):
    streams = {name: stage.run for name, stage in summary.stages.items()}
    _, state = train_locally(make_fusion_config(dataset, tmp_path, fusion="average", **streams))
    assert (state.step, state.finished, state.best["epoch"]) == (0, True, 0)
    assert (tmp_path / "best").exists()


def test_stream_is_fine_tuned_from_the_stream_of_a_run(summary, dataset, tmp_path):
    model = create_job(make_fusion_config(dataset, tmp_path, only="temporal", weights=summary.run)).model
    torch.testing.assert_close(model.state_dict(), read_weights(summary.stages["temporal"].run, "best"))


@pytest.mark.parametrize("subdirectory", ["", "temporal"], ids=["fused", "temporal"])
def test_predict_computes_the_same_flow_as_preprocess(
    summary, video_directory, evaluate_scores, run_json, subdirectory
):
    model = f"{summary.run}/{subdirectory}"
    predictions = run_json("predict", model, video_directory / "val", "--precision", "fp32")
    scores = [list(prediction["scores"].values()) for prediction in predictions]
    expected, _ = evaluate_scores(model)
    assert np.std(expected, axis=0).max() > 1e-3
    np.testing.assert_allclose(scores, expected, atol=1e-6)


def test_more_test_clips_and_flips_change_the_scores(summary, evaluate_scores, default_evaluation):
    default_scores, _ = default_evaluation
    scores, _ = evaluate_scores(summary.run, "--test-clips", 10, "--test-flips")
    assert not np.allclose(scores, default_scores, atol=1e-4)


def test_external_scores_are_averaged_before_the_softmax(
    summary, dataset, evaluate_scores, default_evaluation, tmp_path
):
    external_logits = np.arange(16).reshape(4, 4) % 5 / 2
    # A spreadsheet export: reversed rows and columns, backslashes, semicolons, decimal commas, a BOM and CRLF.
    rows = [
        ";".join([f"{class_name}\\000", *map(str, logits[::-1])]).replace(".", ",")
        for class_name, logits in zip(dataset.manifest.classes, external_logits, strict=True)
    ]
    (tmp_path / "idt.csv").write_text("\r\n".join(["\ufeffVideo;UP;right;left;down", *rows[::-1]]))
    scores, _ = evaluate_scores(summary.run, "--scores", tmp_path / "idt.csv", "--coeff", 1, 3)
    model_scores, _ = default_evaluation
    expected = torch.tensor((np.log(model_scores) + 3 * external_logits) / 4).softmax(1)
    np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_external_probabilities_are_converted_to_logits(summary, evaluate_scores, default_evaluation):
    model_scores, scores_path = default_evaluation
    scores, _ = evaluate_scores(summary.run, "--scores", scores_path)
    np.testing.assert_allclose(scores, model_scores, atol=1e-4)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("video,up,right,left,down\nup/000,1,2,3,4", "no scores for 3 of the 4 videos"),
        ("video,up,right,left\nup/000,1,2,3", "one column for each class.*down"),
        ("video,up,right,left,down\n000.mp4,1,2,3,4", "line 2: .*000.mp4.* matches several videos"),
        ("video,up,right,left,down\nup/000,1,2,,4", "line 2: a score is missing"),
    ],
)
def test_invalid_external_scores_are_rejected(summary, dataset, run_user_error, tmp_path, table, message):
    (tmp_path / "scores.csv").write_text(table)
    stderr = run_user_error(
        "evaluate", summary.run, "--data", dataset.directory.uri, "--scores", tmp_path / "scores.csv"
    )
    assert re.search(message, stderr)
