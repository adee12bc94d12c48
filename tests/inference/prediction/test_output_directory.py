import pytest

from kinoray.errors import UserError
from kinoray.inference.prediction.output_directory import get_output_names, open_output_directory
from kinoray.storage import StoragePath


@pytest.mark.parametrize(
    ("video_uris", "expected_names"),
    [
        (["/data/a.b.mp4", "/c.AVI", "set/clip/images"], ["a.b", "c", "clip"]),
        (["/data/train/1.mp4", "/data/val/1.mp4", "/data/val/2.mp4"], ["train/1", "val/1", "2"]),
        (["a.mp4", "a.avi"], ["a.mp4", "a.avi"]),
    ],
)
def test_output_names_are_shortest_unique_suffixes(video_uris, expected_names):
    assert get_output_names(video_uris) == expected_names


def test_paths_that_differ_only_in_case_are_rejected():
    with pytest.raises(UserError, match="would have the same output files"):
        get_output_names(["/data/a.mp4", "/data/A.mp4"])


def write_explanation(directory, video_uri):
    with open_output_directory(StoragePath.parse(directory), [video_uri], has_per_video_files=True) as (paths,):
        paths.explanation.write_bytes(video_uri.encode())


def test_same_video_can_be_predicted_again(tmp_path):
    write_explanation(tmp_path, "/first/a.mp4")
    (tmp_path / "a-explain.png").write_text("stale")
    write_explanation(tmp_path, "/first/a.mp4")
    assert (tmp_path / "a-explain.png").read_text() == "/first/a.mp4"


def test_files_of_another_video_with_same_name_are_not_overwritten(tmp_path):
    write_explanation(tmp_path, "/first/a.mp4")
    with pytest.raises(UserError, match=r"contains the predictions for /first/a\.mp4"):
        write_explanation(tmp_path, "/second/a.mp4")
