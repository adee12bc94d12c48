"""The text output of `kinoray evaluate` and `kinoray score`. Their results are tested through `--json`."""

import re
import shutil

import pytest

from kinoray.cli.main import main
from tests.support.datasets import preprocess
from tests.support.media import render_moving_spot, write_gaze_images, write_images


@pytest.fixture
def run_evaluate(trained_model_directory, capsys):
    """Evaluate on a dataset, and return the printed lines with single spaces."""

    def run(dataset):
        capsys.readouterr()
        main(["evaluate", trained_model_directory, "--data", dataset.directory.uri])
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return run


def test_class_table_and_metrics_are_printed(run_evaluate, dataset):
    """Top-5 is omitted, because there are four classes."""
    header, *lines = run_evaluate(dataset)
    assert header == "class videos precision recall F1 most confused with"
    assert sorted(line.split()[0] for line in lines[:4]) == ["down", "left", "right", "up"]
    assert [re.sub(r"\d+\.\d+%?", "N", line) for line in lines[5:11]] == [
        "val: 4 videos, with 95% intervals",
        "top-1 N (N to N) majority-class baseline N",
        "mean class accuracy N (N to N)",
        "macro F1 N (N to N)",
        "ROC AUC N (N to N)",
        "mAP N (N to N)",
    ]


@pytest.fixture(scope="module")
def leaky_dataset(ray_cluster, video_directory, tmp_path_factory):
    """Its val split has a training video of the model, one in a group of the train split, and two unshared videos."""
    directory = tmp_path_factory.mktemp("leaky")
    source = shutil.copytree(video_directory, directory / "videos")
    rows = [
        "path,label,split,group",
        "val/down/000.mp4,down,train,a",
        "train/up/000.mp4,up,val,b",
        "val/up/000.mp4,up,val,a",
        "val/left/000.mp4,left,val,c",
        "val/right/000.mp4,right,val,d",
    ]
    (source / "labels.csv").write_text("\n".join(rows))
    return preprocess(source, directory / "shards")


def test_excluded_unshared_and_missing_videos_are_printed(run_evaluate, leaky_dataset):
    text = "\n".join(run_evaluate(leaky_dataset))
    assert "val: 3 videos" in text
    assert "leaves out 1 of 4 val videos" in text
    assert re.search(r"top-1 .* on 2 unshared videos", text)
    assert re.search(r"mean class accuracy .* over 3 of 4 classes", text)


def test_excluded_videos_are_counted_in_json(trained_model_directory, leaky_dataset, run_json):
    results = run_json("evaluate", trained_model_directory, "--data", leaky_dataset.directory.uri)
    assert (results["videos"], results["excluded_train_videos"], results["unshared"]["videos"]) == (3, 1, 2)


def test_saliency_table_has_videos_mean_and_baseline(tmp_path, capsys):
    frames, positions = render_moving_spot(3)
    write_images(tmp_path / "predictions/clip", frames)
    write_gaze_images(tmp_path / "truth/clip", positions)
    main(["score", str(tmp_path / "predictions"), str(tmp_path / "truth")])
    header, video, _, mean, baseline, *_ = capsys.readouterr().out.splitlines()
    assert header.split() == ["video", "frames", "NSS", "CC", "SIM", "AUC-J", "s-AUC", "KLD"]
    assert video.split()[:2] == ["clip", "3"]
    assert mean.split() == ["all", "frames", *video.split()[1:]]
    assert baseline.startswith("center prior")
