import shutil

import cv2
import pytest

from kinoray.cli.main import main


@pytest.fixture(scope="module")
def description(dataset, run_json):
    return run_json("inspect", dataset.directory.uri, "--verify")


def test_json_describes_dataset(description):
    assert description["classes"] == ["down", "left", "right", "up"]
    assert description["failures"] == []
    assert len(description["videos"]) == 20


def test_json_describes_each_video(description):
    expected = {"id": "val/up/000.mp4", "split": "val", "labels": ["up"], "frames": 12, "width": 48, "height": 48}
    assert description["videos"][-1].items() >= expected.items()


def test_json_gives_each_video_its_group(dataset, description):
    assert [video["group"] for video in description["videos"]] == dataset.get_group_ids().tolist()
    assert description["duplicates"] == []


def test_table_counts_videos_by_class_and_split(dataset, capsys):
    main(["inspect", dataset.directory.uri])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows[:2] == [["class", "train", "val"], ["down", "4", "1"]]
    assert rows[5] == ["all", "videos", "16", "4"]


def test_sheet_option_writes_contact_sheet(dataset, run_json, tmp_path):
    run_json("inspect", dataset.directory.uri, "--sheet", tmp_path / "sheet.png")
    assert cv2.imread(str(tmp_path / "sheet.png")).std() > 30


def test_verify_detects_flipped_bit(dataset, run_user_error, tmp_path):
    shutil.copytree(dataset.directory.uri, tmp_path / "copy")
    shard_path = tmp_path / "copy/shards" / dataset[0].entry.rgb.shard
    contents = bytearray(shard_path.read_bytes())
    contents[len(contents) // 2] ^= 1
    shard_path.write_bytes(contents)
    assert f"Corrupt or missing shards: {shard_path}. " in run_user_error("inspect", tmp_path / "copy", "--verify")
