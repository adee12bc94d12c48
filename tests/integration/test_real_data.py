"""Real videos and annotation files, from the directory that KINORAY_TEST_DATA names."""

from collections import Counter
from dataclasses import replace

import pytest

from kinoray.annotations.directory_index import DirectoryIndex
from kinoray.annotations.layouts import LAYOUTS, detect_layout
from kinoray.annotations.listing import list_videos
from kinoray.models.tsm.config import FAMILY
from kinoray.storage import StoragePath
from tests.support.datasets import preprocess
from tests.support.media import decode_video
from tests.support.training import train_locally

# File name: (frame count, width, height)
UNUSUAL_VIDEOS = {
    "RATRACE_wave_f_nm_np1_fr_goo_37.avi": (72, 560, 240),
    "av1_video.mkv": (125, 640, 360),
    "awesome movie.mov": (123, 640, 480),
    "bt601_full_range.mp4": (60, 320, 240),
    "discard_first_keyframe.mp4": (25, 64, 64),
    "h265_10bits.mp4": (30, 200, 200),
    "nasa_13013.mp4": (390, 480, 270),
    "nasa_13013_hdr.mp4": (325, 320, 180),
    "no_duration.webm": (74, 1280, 720),
    "test_non_zero_start.mp4": (12, 199, 112),
    "testsrc2_mpeg4.mp4": (1, 64, 64),
    "testsrc2_odd_height_and_width_444.mp4": (25, 321, 241),
    "unordered.mov": (4, 50, 50),
    "video_0.mov": (3, 568, 320),
    "video_90.mov": (3, 320, 568),
    "weird_aspect.small.mpg": (36, 501, 288),
}
UCF101_GROUPS_PER_FOLD = 7


@pytest.fixture(scope="module")
def ucf101_dataset(ray_cluster, real_data_directory, tmp_path_factory):
    """Twenty of UCF101's videos, with the complete official split files."""
    return preprocess(real_data_directory / "ucf101", tmp_path_factory.mktemp("ucf101"), sampling="sparse")


@pytest.fixture(scope="module")
def arid_listing(real_data_directory):
    labels = str(real_data_directory / "arid6_unseen_scenes.csv")
    return list_videos(StoragePath.parse(real_data_directory / "arid6"), labels)


@pytest.mark.parametrize("filename", UNUSUAL_VIDEOS)
def test_unusual_video_decodes_to_its_last_frame(real_data_directory, filename):
    frame_count, width, height = UNUSUAL_VIDEOS[filename]
    path = real_data_directory / "odd" / filename
    (last_frame,), metadata = decode_video(path, select_frames=lambda count: [count - 1], short_side=1000)
    assert last_frame.shape[:2] == (height, width)
    assert (metadata.frame_count, metadata.width, metadata.height) == (frame_count, width, height)
    assert metadata.warning is None


def test_ucf101_records_missing_videos_and_keeps_all_classes(ucf101_dataset):
    assert len(ucf101_dataset) == 20
    assert len(ucf101_dataset.manifest.failures) == 13_300
    assert len(ucf101_dataset.manifest.classes) == 101


@pytest.mark.parametrize("fold", [1, 2, 3])
def test_ucf101_fold_validates_on_its_seven_groups(ucf101_dataset, fold):
    groups = [int(video.id.split("_g")[1][:2]) for video in ucf101_dataset]
    expected = [index for index, group in enumerate(groups) if (group - 1) // UCF101_GROUPS_PER_FOLD == fold - 1]
    assert list(ucf101_dataset.get_split_indices("val", fold)) == expected


def test_table_outside_source_directory_labels_all_videos(arid_listing):
    assert len(arid_listing.records) == 246
    assert len(arid_listing.classes) == 6
    assert arid_listing.warnings == []


def test_table_split_overrides_directory_name(arid_listing):
    (record,) = [record for record in arid_listing.records if record.id == "val/Jump/Jump_11_10.mp4"]
    assert record.splits == ("train",)


@pytest.mark.parametrize(
    ("labels", "expected_layout", "split_counts", "class_count"),
    [
        ("hmdb51", "hmdb51", {"train": 210, "val": 90, "unused": 27}, 0),
        ("jester", "jester", {"train": 200, "val": 200, "test": 200}, 27),
        ("kinetics", "kinetics", {"val": 199, "test": 199}, 400),
        ("ssv2", "ssv2", {"train": 430}, 86),
        ("tsm_lists/trn_moments_val_videofolder.txt", "list", {"val": 200}, 41),
        ("tsm_lists/mmaction2_video_test_list_multi_label.txt", "list", {"test": 2}, 5),
    ],
)
def test_published_annotations_are_detected_and_read(
    real_data_directory, tmp_path, labels, expected_layout, split_counts, class_count
):
    (tmp_path / "test.mp4").touch()
    source = tmp_path if "mmaction" in labels else real_data_directory / "annotations"
    index = DirectoryIndex(StoragePath.parse(source))
    layout, files = detect_layout(index, StoragePath.parse(real_data_directory / "annotations" / labels), None)
    annotations = LAYOUTS[layout].read(files, index)
    assert layout == expected_layout
    assert Counter(row.splits[0] for row in annotations.rows) == split_counts
    assert len(annotations.classes) == class_count


@pytest.mark.slow
def test_small_preset_learns_real_videos(ray_cluster, real_data_directory, tmp_path):
    dataset = preprocess(real_data_directory / "arid6", tmp_path / "shards")
    config = replace(FAMILY.presets["small"], data=dataset.directory.uri, out=str(tmp_path / "run"))
    _, state = train_locally(config)
    assert state.last["top1"] > 0.84
