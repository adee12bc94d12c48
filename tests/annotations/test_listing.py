"""Merging annotations with the files that exist, and --classes."""

import pytest


@pytest.fixture
def inconsistent_listing(source):
    source.add_files("a.mp4", "b.mp4", "c.mp4")
    source.write_file("t.csv", "path,label,split\na.mp4,x,val\na.mp4,x,train\nb.mp4,,train\nz/c.mp4,x,val\n")
    return source.list_videos()


@pytest.fixture
def one_based_source(source):
    source.add_files("a.mp4", "b.mp4")
    source.write_file("t.csv", "path,label\na.mp4,1\nb.mp4,2\n")
    return source


def test_listed_video_without_a_file_is_missing(inconsistent_listing):
    assert inconsistent_listing.missing_ids == ["z/c.mp4"]


def test_video_in_two_splits_is_kept_once_in_train(inconsistent_listing):
    record = inconsistent_listing.records[0]
    assert (record.id, record.labels, record.splits) == ("a.mp4", ("x",), ("train",))


def test_each_inconsistency_produces_a_warning_that_names_the_video(inconsistent_listing):
    expected_warnings = [
        ("1 of 3", "z/c.mp4"),
        ("two splits", "a.mp4"),
        ("not in the label file", "c.mp4"),
        ("without a label", "b.mp4"),
    ]
    for warning, (problem, video_id) in zip(inconsistent_listing.warnings, expected_warnings, strict=True):
        assert problem in warning
        assert warning.endswith(f": {video_id}.")


def test_numbered_class_file_can_start_at_one(one_based_source):
    one_based_source.write_file("names", "1 x\n2 y y\n3 z\n")
    assert one_based_source.list_rows(classes="names") == [("a.mp4", "x"), ("b.mp4", "y y")]
    assert one_based_source.list_videos(classes="names").warnings == []


def test_unnumbered_class_file_warns_if_label_zero_is_unused(one_based_source):
    one_based_source.write_file("names", "x\ny\nz\n")
    assert "no video has label 0" in one_based_source.list_videos(classes="names").warnings[0]
