"""The label files of the public benchmarks, and the list files of TSM and MMAction2."""

import json

import pytest

from kinoray.errors import UserError
from kinoray.video.files import TimeSpan


@pytest.fixture
def ucf101_source(source):
    """Two folds. One video was converted to MP4, and another is missing."""
    source.add_files("UCF-101/A/a.avi", "UCF-101/B/b.mp4")
    source.write_file("lists/classInd.txt", "1 B\n2 A\n")
    source.write_file("lists/trainlist01.txt", "A/a.avi 2\r\n")
    source.write_file("lists/testlist01.txt", "B/b.avi\r\nB/c.avi")
    source.write_file("lists/trainlist02.txt", "B/b.avi 1")
    source.write_file("lists/testlist02.txt", "A/a.avi")
    return source


@pytest.fixture
def kinetics_source(source):
    source.add_files("val/x/-a_000007_000017.mp4", "b.mkv")
    lines = ["label,youtube_id,time_start,time_end,split", '"air drumming",-a,7,17,val', "b,b,1,11,train"]
    source.write_file("k.csv", "\n".join(lines))
    return source


@pytest.fixture
def something_something_source(source):
    source.add_files("v/7.webm", "v/8.webm")
    train_items = [{"id": "7", "label": "lifting a cup", "template": "Lifting [something], slowly"}]
    source.write_file("train.json", json.dumps(train_items))
    source.write_file("test.json", json.dumps([{"id": "8"}]))
    source.write_file("labels.json", json.dumps({"Lifting something, slowly": "1", "Other": "0"}))
    return source


@pytest.fixture
def jester_source(source):
    source.add_files("frames/12/00001.jpg")
    source.write_file("jester-v1-validation.csv", "12;Swiping Left\n")
    source.write_file("jester-v1-labels.csv", "Thumb Up\nSwiping Left\n")
    return source


def test_ucf101_has_one_split_per_fold(ucf101_source):
    assert ucf101_source.list_rows() == [
        ("UCF-101/A/a.avi", "A", "train", "val"),
        ("UCF-101/B/b.mp4", "B", "val", "train"),
    ]


def test_ucf101_uses_the_official_class_order(ucf101_source):
    assert ucf101_source.list_videos().classes == ["B", "A"]


def test_ucf101_reports_missing_videos(ucf101_source):
    assert ucf101_source.list_videos().missing_ids == ["B/c.avi"]


def test_hmdb51_has_one_split_per_fold(source):
    source.add_files("climb/a.avi", "climb_stairs/a.avi")
    source.write_file("s/climb_test_split1.txt", "a.avi 1 \n")
    source.write_file("s/climb_test_split2.txt", "a.avi 0 \n")
    source.write_file("s/climb_stairs_test_split2.txt", "a.avi 2 \n")
    assert source.list_rows() == [
        ("climb/a.avi", "climb", "train", "unused"),
        ("climb_stairs/a.avi", "climb_stairs", "unused", "val"),
    ]


def test_kinetics_matches_both_file_name_forms(kinetics_source):
    assert kinetics_source.list_rows() == [
        ("b.mkv", "b", "train"),
        ("val/x/-a_000007_000017.mp4", "air drumming", "val"),
    ]


def test_kinetics_trims_only_files_without_a_span_in_their_name(kinetics_source):
    spans = [record.source.span for record in kinetics_source.list_videos().records]
    assert spans == [TimeSpan(1, 11, ignore_if_trimmed=True), None]


def test_something_something_label_is_the_template_without_brackets(something_something_source):
    assert something_something_source.list_rows() == [
        ("v/7.webm", "Lifting something, slowly", "train"),
        ("v/8.webm", "test"),
    ]


def test_something_something_uses_the_official_class_order(something_something_source):
    assert something_something_source.list_videos().classes == ["Other", "Lifting something, slowly"]


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "labels.json, line 1: this is not valid JSON"), ("[]", "labels.json is not in the Something-Something")],
)
def test_something_something_rejects_an_invalid_class_file(something_something_source, content, message):
    something_something_source.write_file("labels.json", content)
    with pytest.raises(UserError, match=message):
        something_something_source.list_videos()


def test_jester_rows_refer_to_image_sequences(jester_source):
    assert jester_source.list_rows() == [("frames/12", "Swiping Left", "val")]
    assert jester_source.list_videos().records[0].source.is_image_sequence


def test_jester_uses_the_official_class_order(jester_source):
    assert jester_source.list_videos().classes == ["Thumb Up", "Swiping Left"]


@pytest.fixture
def tsm_source(source):
    """An image sequence whose name ends with a number, with one frame and class index 2."""
    source.add_files("take 2/img_00001.jpg", "take 2/flow_x_00001.jpg")
    source.write_file("train_videofolder.txt", "take 2 1 2\n")
    source.write_file("names.txt", "a\nb\nc\nd\n")
    return source


@pytest.fixture
def mmaction2_source(source):
    source.add_files("a b.mp4", "c.mp4")
    source.write_file("l.txt", "a b.mp4 0 10\nc.mp4 2\n")
    return source


def test_tsm_path_can_end_with_a_number(tsm_source):
    assert tsm_source.list_rows() == [("take 2", "2", "train")]


def test_class_file_names_the_class_indices(tsm_source):
    listing = tsm_source.list_videos(classes="names.txt")
    assert listing.records[0].labels == ("c",)
    assert listing.classes == ["a", "b", "c", "d"]


def test_precomputed_flow_is_detected(tsm_source):
    assert tsm_source.list_videos().records[0].entry.has_flow


def test_tsm_frame_count_is_not_a_label_for_video_files(source):
    source.add_files("c/a.avi", "c/b.avi")
    source.write_file("train.txt", "c/a 165 0\nc/b 120 1\n")
    assert source.list_rows() == [("c/a.avi", "0", "train"), ("c/b.avi", "1", "train")]


def test_mmaction2_line_can_have_several_labels(mmaction2_source):
    assert mmaction2_source.list_rows(labels="l.txt") == [("a b.mp4", "0", "10"), ("c.mp4", "2")]


def test_classes_include_unused_indices(mmaction2_source):
    assert mmaction2_source.list_videos(labels="l.txt").classes == [str(index) for index in range(11)]


def test_list_without_a_split_name_is_not_detected_automatically(mmaction2_source):
    assert mmaction2_source.list_rows() == [("a b.mp4",), ("c.mp4",)]
