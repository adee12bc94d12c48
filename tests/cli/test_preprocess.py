import shutil

import pytest

from kinoray.cli.main import main


@pytest.fixture
def out(dataset, tmp_path):
    """A copy of a finished dataset, so that the command has nothing to decode."""
    return shutil.copytree(dataset.directory.uri, tmp_path / "out")


def test_json_summarizes_dataset(dataset, video_directory, out, run_json):
    assert run_json("preprocess", video_directory, "--out", out) == {
        "dataset": str(out),
        "digest": dataset.manifest.digest,
        "classes": ["down", "left", "right", "up"],
        "videos": 20,
        "splits": {"train": 16, "val": 4},
        "failures": [],
    }


def test_summary_suggests_training_command(video_directory, out, capsys):
    main(["preprocess", str(video_directory), "--out", str(out)])
    summary, suggestion = capsys.readouterr().out.splitlines()
    assert "contains 20 videos (16 train, 4 val) in 4 classes" in summary
    assert suggestion == f"Next: kinoray train tsm --data {out}"
