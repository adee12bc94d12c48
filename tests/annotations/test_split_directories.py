"""Splits that come from directory names, with and without label files."""

import pytest

from kinoray.errors import UserError

SPLITS = ["test", "train", "val"]


def write_table(source, filename, paths):
    source.add_files(*paths)
    source.write_file(filename, "\n".join(["path,label", *(f"{path},run" for path in paths)]))


def get_splits(source, **options):
    return [" ".join(record.splits) for record in source.list_videos(**options).records]


@pytest.mark.parametrize("filename", ["training_data.csv", "labels.csv", "test_labels.csv"])
@pytest.mark.parametrize("pattern", ["{}/run", "videos/{}", "videos/run/{}", "training_data/{}/run", "a/b/c/{}_set/d"])
def test_table_takes_splits_from_directories(source, filename, pattern):
    write_table(source, filename, [f"{pattern.format(split)}/1.mp4" for split in SPLITS])
    assert get_splits(source) == SPLITS


def test_list_file_takes_splits_from_directories(source):
    source.add_files(*(f"{split}/1.mp4" for split in SPLITS))
    source.write_file("train_list.txt", "\n".join(f"{split}/1.avi 0" for split in SPLITS))
    assert get_splits(source) == SPLITS


def test_fixation_table_takes_splits_from_directories(source):
    paths = [f"videos/{split}/1.mp4" for split in SPLITS]
    source.add_files(*paths)
    source.write_file("train.csv", "\n".join(["video,start_s,duration_s,x,y", *(f"{path},0,1,5,5" for path in paths)]))
    assert get_splits(source) == SPLITS


def test_split_column_overrides_directories(source):
    source.add_files("train/1.mp4", "val/1.mp4")
    source.write_file("t.csv", "path,label,split\ntrain/1.mp4,run,train\nval/1.mp4,run,train")
    assert get_splits(source) == ["train", "train"]


def test_one_table_per_split_overrides_directories(source):
    write_table(source, "train.csv", ["train/1.mp4", "val/1.mp4"])
    write_table(source, "test.csv", ["train/2.mp4"])
    assert get_splits(source) == ["train", "test", "train"]


def test_val_directory_in_training_table_is_val(source):
    write_table(source, "train.csv", ["train/1.mp4", "val/1.mp4"])
    write_table(source, "test.csv", ["test/1.mp4"])
    assert get_splits(source) == SPLITS


def test_directory_named_after_label_is_not_a_split(source):
    source.add_files("videos/test/1.mp4", "videos/train/1.mp4")
    source.write_file("t.csv", "path,label\nvideos/test/1.mp4,Test\nvideos/train/1.mp4,Train")
    assert get_splits(source) == ["", ""]


def test_wrapper_directory_named_after_split_is_ignored(source):
    source.add_files(*(f"training_data/{split}/run/1.mp4" for split in SPLITS))
    assert [row[1:] for row in source.list_rows()] == [("run", split) for split in SPLITS]


@pytest.mark.parametrize("has_table", [False, True])
def test_stray_directory_is_unused_and_reported(source, has_table):
    paths = [f"{label}/{split}/1.mp4" for label in ("jump", "run") for split in SPLITS] + ["run/old/1.mp4"]
    source.add_files(*paths)
    if has_table:
        write_table(source, "labels.csv", paths)
    assert get_splits(source) == [*SPLITS, "unused", *SPLITS]
    assert source.list_videos().warnings[-1].endswith("and not used: run/old/1.mp4.")


def test_videos_beside_test_directory_are_training_candidates(source):
    source.add_files("jump/cam1/1.mp4", "run/cam1/1.mp4", "run/test/1.mp4")
    assert get_splits(source) == ["", "", "test"]


def test_majority_outside_split_directories_is_rejected(source):
    source.add_files("run/train/1.mp4", "run/test/1.mp4", *(f"jump/cam1/{index}.mp4" for index in range(3)))
    with pytest.raises(UserError, match="3 videos outside the train, val and test directories"):
        source.list_videos()


def test_rows_of_one_video_keep_all_group_values(source):
    source.add_files("a.mp4")
    source.write_file("t.csv", "path,label,group\na.mp4,x,\na.mp4,y,ann\na.mp4,z,bob")
    assert source.list_videos().records[0].group_values == ("ann", "bob")
