"""Matching paths by their trailing components."""

import pytest

from kinoray.annotations.directory_index import PathSuffixIndex, match_map_directories

PATHS = ["a.mp4", "x/a.mp4", "x/b.mp4", "y/b.mp4", "xy/Caf\u00e9.avi"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        pytest.param("a.mp4", ["a.mp4"], id="full_path_precedes_suffix"),
        pytest.param("b.mp4", ["x/b.mp4", "y/b.mp4"], id="ambiguous_suffix"),
        pytest.param(".\\X\\B", ["x/b.mp4"], id="case_slashes_and_extension"),
        pytest.param("cafe\u0301.avi", ["xy/Caf\u00e9.avi"], id="unicode_form"),
        pytest.param("y/Caf\u00e9.avi", [], id="partial_component"),
        pytest.param("x/b.avi", [], id="different_extension"),
    ],
)
def test_suffix_index_finds_matching_paths(name, expected):
    assert PathSuffixIndex(PATHS).find(name) == expected


@pytest.mark.parametrize(
    ("predicted", "ground_truth", "expected"),
    [
        pytest.param("0001", ["video/001.AVI", "video/010.AVI"], ["video/001.AVI"], id="zeros_and_extension"),
        pytest.param("clip", ["test/clip/images"], ["test/clip/images"], id="images_directory"),
        pytest.param("run/x/a", ["x/a", "y/a"], ["x/a"], id="longest_suffix"),
        pytest.param("a", ["a", "y/a"], ["a", "y/a"], id="ambiguous"),
        pytest.param("val/run/a", ["train/a", "val/a"], ["val/a"], id="same_split"),
    ],
)
def test_map_directory_matches_its_ground_truth(predicted, ground_truth, expected):
    assert match_map_directories([predicted], ground_truth) == {predicted: expected}


def test_map_directory_without_ground_truth_is_omitted():
    assert match_map_directories(["val/a", "b"], ["train/a"]) == {}
