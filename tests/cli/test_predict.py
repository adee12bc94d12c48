"""The text output of `kinoray predict`. tests/inference/prediction checks its results."""

import re

import pytest

from kinoray.cli import predict
from kinoray.cli.main import main


@pytest.fixture
def run_predict(trained_model_directory, tmp_path, monkeypatch, capsys):
    """Run `kinoray predict` in an empty directory, and return the lines of its stdout."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        main(["predict", trained_model_directory, *map(str, arguments)])
        return capsys.readouterr().out.splitlines()

    return run


def test_classes_are_printed_by_descending_score(run_predict, video_directory):
    video_path = video_directory / "val/up/000.mp4"
    video_line, *class_lines = run_predict(video_path)
    percentages = [float(line.partition("%")[0]) for line in class_lines]
    assert video_line == str(video_path)
    assert sorted(line.split()[-1] for line in class_lines) == ["down", "left", "right", "up"]
    assert percentages == sorted(percentages, reverse=True)


def test_plain_classification_writes_no_files(run_predict, video_directory, tmp_path):
    run_predict(video_directory / "val/up")
    assert not list(tmp_path.iterdir())


def test_timeline_prints_spans_and_file_paths(run_predict, video_directory):
    _, header, span, *path_lines = run_predict(video_directory / "val/up", "--window", 1)
    assert header.split() == ["label", "start", "end", "score"]
    assert re.fullmatch(r" +\w+ +0:00\.0 +0:00\.5 +[\d.]+%", span)
    assert path_lines == [
        "  Timeline plot: predictions/000-timeline.png",
        "Wrote the results for 1 video to predictions/timeline.csv.",
    ]


def test_many_results_are_only_written_to_table(run_predict, video_directory, monkeypatch):
    monkeypatch.setattr(predict, "MAX_PRINTED_VIDEOS", 3)
    lines = run_predict(video_directory / "val", "--out", "scores.csv")
    assert lines == ["Wrote the results for 4 videos to scores.csv."]
