import csv
import json
import tracemalloc

import numpy as np
import pytest

from kinoray.errors import UserError
from kinoray.inference.evaluation.results import ClassificationResult, check_results_directory
from kinoray.storage import StoragePath
from kinoray.tasks.classification import compute_plot_data
from kinoray.tasks.classification_metrics import LabeledPredictions, compute_scores, count_confusions
from kinoray.visualization.plots import plot_classification_results


def create_result(predictions):
    return ClassificationResult(
        summary={},
        predictions=predictions,
        video_ids=[f"{row}.mp4" for row in range(len(predictions.labels))],
        confusion_counts=count_confusions(predictions),
        plots={},
    )


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture
def results_directory(tmp_path):
    """The tables for two correct predictions, a confident misclassification (1.mp4) and a close one (3.mp4)."""
    logits = np.log(np.float32([[0.875, 0.125], [0.0625, 0.9375], [0.375, 0.625], [0.5625, 0.4375]]))
    predictions = LabeledPredictions(logits, np.eye(2, dtype=bool)[[0, 0, 1, 1]], ["walk", "run"])
    create_result(predictions).write_files(StoragePath.parse(tmp_path))
    return tmp_path


def test_classification_tables_have_documented_columns(results_directory):
    assert {path.name: path.read_text().splitlines()[0] for path in results_directory.iterdir()} == {
        "scores.csv": "video,true_label,predicted_label,walk,run",
        "classes.csv": "name,videos,top1,mistaken_for,precision,recall,f1,roc_auc,average_precision",
        "confusion.csv": "true_label,predicted_label,videos",
        "thresholds.csv": "class,threshold,true_positives,false_positives,false_negatives,precision,recall,f1",
        "review.csv": "video,true_label,predicted_label,true_label_probability,alternative_label,"
        "alternative_probability,label_error_score",
    }


def test_class_table_has_the_metrics_of_each_class(results_directory):
    assert (results_directory / "classes.csv").read_text().splitlines()[1] == "walk,2,0.5,run,0.5,0.5,0.5,0.5,0.75"


def test_review_table_starts_with_the_most_contradicted_label(results_directory):
    rows = read_rows(results_directory / "review.csv")
    assert [row["video"] for row in rows] == ["1.mp4", "3.mp4", "2.mp4", "0.mp4"]
    assert list(rows[0].values()) == ["1.mp4", "walk", "run", "0.0625", "run", "0.9375", "0.875"]


def test_review_table_finds_a_missing_and_an_extra_label(tmp_path):
    labels = np.array([[1, 0], [1, 0], [1, 1]], bool)
    predictions = LabeledPredictions(np.float32([[5, -5], [5, 4], [5, -6]]), labels, ["walk", "run"], multi_label=True)
    create_result(predictions).write_files(StoragePath.parse(tmp_path))
    rows = [(row["video"], row["alternative_label"]) for row in read_rows(tmp_path / "review.csv")]
    assert rows == [("2.mp4", ""), ("1.mp4", "run"), ("0.mp4", "run")]


@pytest.mark.parametrize(
    "line", ["walk,0.05,2,2,0,0.5,1.0,0.666667", "walk,0.6,1,0,1,1.0,0.5,0.666667", "walk,0.9,0,0,2,,0.0,0.0"]
)
def test_threshold_table_counts_the_videos_above_each_threshold(results_directory, line):
    assert line in (results_directory / "thresholds.csv").read_text().splitlines()


def test_cost_is_linear_in_the_number_of_classes(dataset, tmp_path):
    """A dense confusion matrix would take 200 MB."""
    logits = np.random.default_rng(0).random((2, 5000), np.float32)
    predictions = LabeledPredictions(logits, np.eye(2, 5000, dtype=bool), [f"class{index}" for index in range(5000)])
    compute_scores(predictions.select_videos(np.ones(2, bool)), np.arange(2))  # imports scikit-learn, untraced
    tracemalloc.start()
    try:
        compute_scores(predictions, np.arange(2))
        plot_data = compute_plot_data(predictions, dataset, np.arange(2))
        plot_classification_results({key: plot_data[key] for key in ("classes", "confusion_counts")}, dataset, "title")
        result = create_result(predictions)
        result.write_files(StoragePath.parse(tmp_path))
        output = json.dumps(result.to_json(), allow_nan=False)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 100e6
    assert len(output) + len(json.dumps(plot_data)) + sum(path.stat().st_size for path in tmp_path.iterdir()) < 2e6


def test_stale_misclassification_plot_is_deleted(tmp_path):
    (tmp_path / "mistakes.png").touch()
    predictions = LabeledPredictions(np.float32([[1, 0]]), np.array([[True, False]]), ["walk", "run"])
    create_result(predictions).write_files(StoragePath.parse(tmp_path))
    assert not (tmp_path / "mistakes.png").exists()


def test_tables_of_previous_evaluation_are_accepted(results_directory):
    check_results_directory(StoragePath.parse(results_directory))


def test_tables_of_previous_release_are_accepted(tmp_path):
    (tmp_path / "scores.csv").write_text("video,label,predicted,walk,run\n")
    (tmp_path / "confusion.csv").write_text("label,walk,run\n")
    check_results_directory(StoragePath.parse(tmp_path))


def test_review_table_with_an_added_column_is_not_overwritten(results_directory):
    path = results_directory / "review.csv"
    path.write_text(path.read_text().replace("\n", ",corrected_label\n", 1))
    with pytest.raises(UserError, match="its columns were edited"):
        check_results_directory(StoragePath.parse(results_directory))


def test_unrelated_table_is_not_overwritten(trained_model_directory, dataset, run_user_error, tmp_path):
    (tmp_path / "classes.csv").write_text("walk\nrun\n")
    stderr = run_user_error("evaluate", trained_model_directory, "--data", dataset.directory.uri, "--out", tmp_path)
    assert "was not written by an evaluation" in stderr
    assert (tmp_path / "classes.csv").read_text() == "walk\nrun\n"
