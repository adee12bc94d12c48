"""Finding videos without a label file, and reading labels and splits from directory names."""

import pytest

from kinoray.annotations.discovery import discover_videos
from kinoray.errors import UserError
from kinoray.video.files import VideoSource


def test_file_is_one_video(source):
    source.add_files("a.bin")
    path = source.storage_path / "a.bin"
    assert discover_videos(path).sources == {"": VideoSource(path)}


def test_directory_of_images_is_one_video(source):
    source.add_files("1.png", "2.png")
    expected = VideoSource(source.storage_path, is_image_sequence=True)
    assert discover_videos(source.storage_path).sources == {"": expected}


def test_images_next_to_a_longer_sequence_are_not_a_video(source):
    source.add_files("cover.png", "clip/1.png", "clip/2.png")
    expected = VideoSource(source.storage_path / "clip", is_image_sequence=True)
    assert discover_videos(source.storage_path).sources == {"clip": expected}


def test_image_sequences_next_to_video_files_are_skipped_with_a_note(source):
    source.add_files("x/a.mp4", "frames/1.png")
    discovered = discover_videos(source.storage_path)
    assert list(discovered.sources) == ["x/a.mp4"]
    assert discovered.notes[0].endswith(": frames.")


def test_gaze_directories_are_not_videos(source):
    source.add_files("clip/images/1.png", "clip/maps/1.png", "clip/fixation/1.png")
    assert list(discover_videos(source.storage_path).sources) == ["clip/images"]


def test_excluded_directory_is_not_searched(source):
    source.add_files("a.mp4", "out/a-overlay.mp4")
    assert list(discover_videos(source.storage_path, exclude=source.storage_path / "out").sources) == ["a.mp4"]


def test_directory_without_videos_is_rejected(source):
    source.add_files("notes.txt")
    with pytest.raises(UserError, match="contains no videos"):
        discover_videos(source.storage_path)


def test_nonexistent_path_is_rejected(source):
    with pytest.raises(UserError, match="no file or directory"):
        discover_videos(source.storage_path / "missing")


def test_classes_and_videos_are_in_natural_order(source):
    source.add_files("10/a.MP4", "2/a.MP4")
    assert source.list_rows() == [("2/a.MP4", "2"), ("10/a.MP4", "10")]
    assert source.list_videos().classes == ["2", "10"]


def test_system_files_and_thumbnails_are_ignored_silently(source):
    source.add_files("2/a.MP4", "2/.DS_Store", "2/._a.MP4", "__MACOSX/2/a.mp4", "2/a.jpg")
    listing = source.list_videos()
    assert [record.id for record in listing.records] == ["2/a.MP4"]
    assert listing.notes == listing.warnings == listing.missing_ids == []


def test_nested_video_takes_the_outermost_class_with_a_warning(source):
    source.add_files("10/a.MP4", "2/deep/b.gif")
    assert source.list_rows() == [("2/deep/b.gif", "2"), ("10/a.MP4", "10")]
    (warning,) = source.list_videos().warnings
    assert "2/deep/b.gif is “2”" in warning


@pytest.mark.parametrize("val_name", ["val", "Val", "valid", "validation", "val_set"])
def test_split_directories_can_contain_class_directories(source, val_name):
    source.add_files("Train/jump/a.mp4", "Train/jump/b.mp4", f"{val_name}/Jump/a.mp4", "test/c.mp4")
    assert source.list_rows() == [
        ("test/c.mp4", "test"),
        ("Train/jump/a.mp4", "jump", "train"),
        ("Train/jump/b.mp4", "jump", "train"),
        (f"{val_name}/Jump/a.mp4", "jump", "val"),
    ]


def test_class_directories_can_contain_split_directories(source):
    source.add_files("a/train/1.mp4", "b/val/1.mp4")
    assert source.list_rows() == [("a/train/1.mp4", "a", "train"), ("b/val/1.mp4", "b", "val")]


def test_class_named_train_in_a_wrapper_directory_is_not_a_split(source):
    source.add_files("all/car/a.mp4", "all/train/a.mp4")
    assert source.list_rows() == [("all/car/a.mp4", "car"), ("all/train/a.mp4", "train")]
    assert source.list_videos().classes == ["car", "train"]


def test_symlink_cycle_is_not_followed(source):
    source.add_files("all/car/a.mp4", "all/train/a.mp4")
    (source.path / "all/car/loop").symlink_to(source.path / "all")
    assert len(source.list_videos().records) == 2


def test_unknown_directory_next_to_splits_is_rejected(source):
    source.add_files("train/a/1.mp4", "vall/a/1.mp4")
    with pytest.raises(UserError, match="not splits: vall"):
        source.list_videos()


def test_videos_in_the_root_have_no_labels(source):
    source.add_files("a.mp4", "b.mp4")
    assert source.list_rows() == [("a.mp4",), ("b.mp4",)]


def test_unlabelled_layout_ignores_directory_names(source):
    source.add_files("a.mp4", "c/a.mp4")
    assert source.list_rows(layout="unlabelled") == [("a.mp4",), ("c/a.mp4",)]


def test_non_video_file_is_skipped_with_a_note(source):
    source.add_files("a.mp4", "notes.docx")
    (note,) = source.list_videos().notes
    assert "notes.docx" in note


def test_unrecognized_table_produces_a_warning(source):
    source.add_files("train/a.mp4", "test/b.mp4")
    source.write_file("t.csv", "path,gesture\ntrain/a.mp4,x\n")
    assert "No labels were read from t.csv" in source.list_videos().warnings[0]
