"""Stored descriptors, and their computation from the frames of a dataset that has none."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from kinoray.data import descriptors
from kinoray.data.dataset import Dataset
from kinoray.data.descriptors import DESCRIPTORS_DIRECTORY, read_fingerprints
from kinoray.data.matching import match_fingerprints
from tests.support.datasets import preprocess
from tests.support.media import encode_video, render_scene

VIDEO_INDICES = range(4)


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    """Four takes from one fixed camera."""
    directory = tmp_path_factory.mktemp("takes")
    for take, name in enumerate(["train/a/0", "train/b/1", "val/a/2", "val/b/3"]):
        encode_video(directory / f"{name}.mp4", render_scene(0, take, count=90))
    return directory


@pytest.fixture(scope="module")
def full_dataset(source_directory, tmp_path_factory):
    return preprocess(source_directory, tmp_path_factory.mktemp("full"))


@pytest.fixture(scope="module")
def sparse_dataset(source_directory, tmp_path_factory):
    return preprocess(source_directory, tmp_path_factory.mktemp("sparse"), sampling="sparse", short_side=48)


def copy_without_descriptors(dataset, directory):
    return Dataset(shutil.copytree(dataset.directory.uri, directory, ignore=shutil.ignore_patterns("descriptors")))


def assert_same_videos(fingerprints, expected_fingerprints):
    for fingerprint, expected in zip(fingerprints, expected_fingerprints, strict=True):
        assert match_fingerprints(fingerprint[None], expected[None]).all()


def test_fingerprints_do_not_depend_on_storage_options(full_dataset, sparse_dataset):
    fingerprints = read_fingerprints(full_dataset, VIDEO_INDICES)
    assert np.array_equal(read_fingerprints(sparse_dataset, VIDEO_INDICES), fingerprints)
    assert len(np.unique(fingerprints, axis=0)) == 4


@pytest.mark.parametrize("video_indices", [[3, 0, 3], []])
def test_fingerprints_follow_order_of_indices(full_dataset, video_indices):
    expected = read_fingerprints(full_dataset, VIDEO_INDICES)[video_indices]
    assert np.array_equal(read_fingerprints(full_dataset, video_indices), expected)


@pytest.mark.parametrize("dataset_name", ["full_dataset", "sparse_dataset"])
def test_stored_frames_replace_missing_descriptors_without_writing(request, dataset_name, tmp_path):
    dataset = request.getfixturevalue(dataset_name)
    copy = copy_without_descriptors(dataset, tmp_path / "copy")
    assert_same_videos(read_fingerprints(copy, VIDEO_INDICES), read_fingerprints(dataset, VIDEO_INDICES))
    assert not (tmp_path / "copy" / DESCRIPTORS_DIRECTORY).exists()


def test_stored_frames_replace_corrupt_descriptors(full_dataset, tmp_path):
    directory = Path(shutil.copytree(full_dataset.directory.uri, tmp_path / "copy"))
    (directory / DESCRIPTORS_DIRECTORY / full_dataset[0].entry.rgb.shard).write_bytes(b"ARROW1")
    assert_same_videos(read_fingerprints(Dataset(directory), [0]), read_fingerprints(full_dataset, [0]))


def test_preprocess_stores_missing_descriptors(source_directory, full_dataset, tmp_path, monkeypatch):
    copy_without_descriptors(full_dataset, tmp_path / "copy")
    updated = preprocess(source_directory, tmp_path / "copy")
    assert updated.manifest.shards == full_dataset.manifest.shards
    monkeypatch.setattr(descriptors, "decode_jpeg", None)  # Decoding a stored frame would raise TypeError.
    assert_same_videos(read_fingerprints(updated, VIDEO_INDICES), read_fingerprints(full_dataset, VIDEO_INDICES))
