import csv

import pytest
from pyarrow import parquet

from kinoray.errors import UserError
from kinoray.inference.prediction.results import ClassificationOutput, TimelineOutput, VideoResult, open_results_table
from kinoray.storage import StoragePath
from tests.support.predictions import copy_model_with_renamed_classes


def write_table(path, kind, classes, result):
    with open_results_table(StoragePath.parse(path), kind, classes) as write_result:
        write_result(result)


def read_rows(path):
    if path.suffix == ".csv":
        return list(csv.DictReader(path.read_text().splitlines()))
    return parquet.read_table(path).to_pylist()


@pytest.fixture(scope="module")
def scores_table(trained_model_directory, video_path, predict, tmp_path_factory):
    """The JSON result, CSV header and CSV row of a model with a class named like a column and one like a formula."""
    directory = tmp_path_factory.mktemp("table")
    new_names = {"down": "label", "up": "=1+1"}
    model = copy_model_with_renamed_classes(trained_model_directory, directory / "model", new_names)
    (result,) = predict(model, video_path, "--out", directory / "scores.csv")
    header, row = csv.reader((directory / "scores.csv").read_text().splitlines())
    return result, header, row


def test_csv_header_escapes_reserved_and_formula_class_names(scores_table):
    _, header, _ = scores_table
    assert header == ["video", "label", "score", "error", "label (class)", "left", "right", "'=1+1"]


def test_csv_row_has_scores_at_full_precision(scores_table):
    result, _, row = scores_table
    assert [float(cell) for cell in row[4:]] == list(result["scores"].values())
    assert float(row[2]) == result["scores"][result["label"]]


def test_parquet_renames_class_that_collides_with_column(tmp_path):
    result = VideoResult("a.mp4", ClassificationOutput("label", {"label": 0.75, "up": 0.25}))
    write_table(tmp_path / "scores.parquet", "scores", ["label", "up"], result)
    expected = {"video": "a.mp4", "label": "label", "score": 0.75, "error": None, "label (class)": 0.75, "up": 0.25}
    assert read_rows(tmp_path / "scores.parquet") == [expected]


def test_timeline_without_spans_has_one_empty_row(tmp_path):
    result = VideoResult("a.mp4", TimelineOutput([], StoragePath.parse(tmp_path / "plot.png")))
    write_table(tmp_path / "timeline.csv", "timeline", ["up"], result)
    assert (tmp_path / "timeline.csv").read_text().splitlines()[1:] == ["a.mp4,,,,,"]


@pytest.mark.parametrize("filename", ["scores.csv", "scores.parquet"])
def test_previous_predictions_are_replaced(filename, tmp_path):
    for video in ("first.mp4", "second.mp4"):
        write_table(tmp_path / filename, "scores", ["up"], VideoResult(video, ClassificationOutput("up", {"up": 1.0})))
    assert [row["video"] for row in read_rows(tmp_path / filename)] == ["second.mp4"]


@pytest.mark.parametrize("filename", ["labels.csv", "labels.parquet"])
def test_unrelated_table_is_not_overwritten(filename, trained_model_directory, video_path, run_user_error, tmp_path):
    content = "video,label\na.mp4,up\n"
    (tmp_path / filename).write_text(content)
    stderr = run_user_error("predict", trained_model_directory, video_path, "--out", tmp_path / filename)
    assert "is not a table of predictions" in stderr
    assert (tmp_path / filename).read_text() == content


def test_directory_is_rejected_as_table(tmp_path):
    (tmp_path / "scores.csv").mkdir()
    with pytest.raises(UserError, match="is a directory"):
        write_table(tmp_path / "scores.csv", "scores", [], VideoResult("a.mp4"))
