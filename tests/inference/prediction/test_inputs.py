import pytest

from kinoray.inference.prediction.inputs import list_inputs
from kinoray.locking import OutputKind, lock_output_directory
from kinoray.storage import StoragePath
from tests.support.media import make_indexed_frames, write_images


def list_uris(*paths, output_directory=None):
    return [item.uri for item in list_inputs([str(path) for path in paths], output_directory)]


@pytest.fixture
def image_tree(tmp_path):
    """Two image sequences, a cover image beside them, and a subdirectory with a thumbnail in one."""
    for relative_path, image_count in {"": 1, "a": 3, "a/thumbnails": 1, "b": 3}.items():
        write_images(tmp_path / relative_path, make_indexed_frames(image_count))
    return tmp_path


def test_cover_image_does_not_hide_image_sequences(image_tree):
    assert {str(image_tree / "a"), str(image_tree / "b")} <= set(list_uris(image_tree))


def test_image_sequence_with_thumbnails_is_one_video(image_tree):
    assert list_uris(image_tree / "a") == [str(image_tree / "a")]


def test_video_that_is_given_twice_is_listed_once(video_path):
    assert list_uris(video_path, video_path.parent) == [str(video_path)]


def test_previous_predictions_are_not_inputs(tmp_path):
    output_directory = StoragePath.parse(tmp_path / "predictions")
    with lock_output_directory(output_directory, OutputKind.PREDICTIONS):
        (tmp_path / "predictions/a-overlay.mp4").touch()
    (tmp_path / "a.mp4").touch()
    assert list_uris(tmp_path, output_directory=output_directory) == [str(tmp_path / "a.mp4")]
