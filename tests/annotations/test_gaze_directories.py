"""The directory layouts of the saliency benchmarks."""

import pytest

from kinoray.annotations.listing import list_videos


def add_gaze_files(source, clip):
    source.add_files(f"{clip}/maps/0001.png", f"{clip}/fixation/0001.png")


def list_gaze_rows(listing, source):
    """Return the id, the splits and the directory that contains `maps` for each record."""
    rows = []
    for record in listing.records:
        clip = record.gaze.map_directory.parent.uri.removeprefix(f"{source.path}/") if record.gaze else None
        rows.append((record.id, record.splits, clip))
    return rows


@pytest.fixture
def clip_source(source):
    """Three clips with `images`. One has no `maps`."""
    source.add_files("training/clip2/images/0001.png", "training/clip2/fixation/0001.png")
    for clip in ("training/clip1", "testing/clip1"):
        source.add_files(f"{clip}/images/0001.png")
        add_gaze_files(source, clip)
    return source


def test_clip_images_are_paired_with_the_adjacent_maps(clip_source):
    assert list_gaze_rows(clip_source.list_videos(), clip_source) == [
        ("testing/clip1/images", ("test",), "testing/clip1"),
        ("training/clip1/images", ("train",), "training/clip1"),
    ]


def test_clip_without_maps_produces_a_warning(clip_source):
    assert "1 clip without maps: training/clip2/images" in clip_source.list_videos().warnings[0]


def test_equally_numbered_videos_are_paired_within_their_split(source):
    for clip in ("train/011", "val/011"):
        source.add_files(f"{clip}.mp4")
        add_gaze_files(source, clip)
    assert list_gaze_rows(source.list_videos(), source) == [
        ("train/011.mp4", ("train",), "train/011"),
        ("val/011.mp4", ("val",), "val/011"),
    ]


def test_dhf1k_number_determines_the_maps_and_the_split(source):
    source.add_files("video/600.AVI", "video/601.AVI", "video/701.AVI")
    add_gaze_files(source, "annotation/0600")
    add_gaze_files(source, "annotation/0601")
    listing = list_videos(source.storage_path / "video", labels=str(source.path / "annotation"))
    assert list_gaze_rows(listing, source) == [
        ("600.AVI", ("train",), "annotation/0600"),
        ("601.AVI", ("val",), "annotation/0601"),
        ("701.AVI", ("test",), None),
    ]


def test_dhf1k_annotation_without_a_video_is_missing(source):
    source.add_files("video/001.AVI")
    add_gaze_files(source, "annotation/0001")
    add_gaze_files(source, "annotation/0002")
    assert source.list_videos().missing_ids == ["002.AVI"]
