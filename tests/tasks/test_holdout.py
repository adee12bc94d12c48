"""Selecting the videos that a score may count."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kinoray.data.dataset import Dataset
from kinoray.data.descriptors import FINGERPRINT_BYTES, read_fingerprints
from kinoray.data.schema import KNOWN_SCENES_NOTE
from kinoray.errors import UserError
from kinoray.tasks.holdout import TrainingVideos, merge_training_videos, select_holdout
from kinoray.video.synthetic import render_videos
from tests.support.datasets import preprocess
from tests.support.media import encode_video, make_texture

VAL_IDS = ["val/a/copy.mp4", "val/a/new.mp4", "val/b/new.mp4", "val/b/same_scene.mp4"]


def render_scene(scene_seed, motion_seed):
    """Return the frames of a fixed camera, in which a bright square follows a random path."""
    frames = np.repeat(make_texture(32, 48, scene_seed).repeat(2, 0).repeat(2, 1)[None] // 2, 16, axis=0)
    rng = np.random.default_rng(motion_seed)
    path = np.linspace(rng.integers(0, (48, 10)), rng.integers((0, 70), (48, 80)), len(frames)).astype(int)
    for frame, (y, x) in zip(frames, path[:: rng.choice([1, -1])], strict=True):
        frame[y : y + 16, x : x + 16] = 255
    return list(frames)


@pytest.fixture(scope="module")
def leaky_directory(ray_cluster, tmp_path_factory):
    """A dataset whose val split has a copy of a training video, and another video of a training scene."""
    directory = tmp_path_factory.mktemp("leaky")
    seeds = {
        "train/a/0.mp4": (0, 0),
        "train/b/1.mp4": (1, 1),
        **dict(zip(VAL_IDS, [(0, 0), (2, 2), (3, 3), (1, 4)], strict=True)),
    }
    for name, (scene_seed, motion_seed) in seeds.items():
        encode_video(directory / "videos" / name, render_scene(scene_seed, motion_seed))
    return preprocess(directory / "videos", directory / "shards").directory


@pytest.fixture
def leaky_dataset(leaky_directory):
    """A new instance for each test, which may therefore replace its manifest or index."""
    return Dataset(leaky_directory)


def get_training_videos(dataset, *extra_ids, is_complete=True):
    """Return the videos of the train split of `dataset`, and those with `extra_ids`."""
    video_ids = dataset.index["id"].to_pylist()
    video_indices = [*dataset.get_split_indices("train"), *map(video_ids.index, extra_ids)]
    return TrainingVideos(read_fingerprints(dataset, video_indices), is_complete)


def select_videos(dataset, *training_videos, split="val"):
    return select_holdout(dataset, split, 1, dataset.get_split_indices(split), training_videos)


def get_ids(dataset, video_indices):
    return [dataset[index].id for index in video_indices]


def replace_split_info(dataset, **changes):
    dataset.manifest = replace(dataset.manifest, split=replace(dataset.manifest.split, **changes))


def test_copy_of_a_training_video_is_excluded_but_its_scene_is_not(leaky_dataset):
    holdout = select_videos(leaky_dataset, get_training_videos(leaky_dataset))
    assert get_ids(leaky_dataset, holdout.video_indices) == VAL_IDS[1:]
    assert holdout.is_kept.tolist() == [False, True, True, True]
    assert holdout.excluded_train_count == 1
    assert holdout.notes == ["The score leaves out 1 of 4 val videos, which the model has seen in training."]


def test_video_of_a_training_scene_is_shared(leaky_dataset):
    holdout = select_videos(leaky_dataset, get_training_videos(leaky_dataset))
    assert get_ids(leaky_dataset, holdout.video_indices[~holdout.is_unshared]) == ["val/b/same_scene.mp4"]


def test_version_without_groups_derives_them_from_its_frames(leaky_dataset):
    training_videos = get_training_videos(leaky_dataset)
    leaky_dataset.index = leaky_dataset.index.drop_columns(["group", "split_group"])
    holdout = select_videos(leaky_dataset, training_videos)
    assert holdout.is_kept.tolist() == [False, True, True, True]
    assert holdout.is_unshared.tolist() == [True, True, False]
    assert len(set(holdout.group_ids)) == 3


def test_ensemble_excludes_the_training_videos_of_every_model(leaky_dataset):
    models = [get_training_videos(leaky_dataset, video_id) for video_id in ("val/a/new.mp4", "val/b/new.mp4")]
    assert get_ids(leaky_dataset, select_videos(leaky_dataset, *models).video_indices) == ["val/b/same_scene.mp4"]


def test_train_split_is_scored_whole(leaky_dataset):
    holdout = select_videos(leaky_dataset, get_training_videos(leaky_dataset), split="train")
    assert (holdout.excluded_train_count, holdout.notes) == (0, [])


def test_split_with_only_training_videos_is_rejected(leaky_dataset):
    with pytest.raises(UserError, match="No video is left to score in the val split"):
        select_videos(leaky_dataset, get_training_videos(leaky_dataset, *VAL_IDS))


def test_empty_split_is_not_an_error(leaky_dataset):
    holdout = select_videos(leaky_dataset, get_training_videos(leaky_dataset), split="test")
    assert (len(holdout.video_indices), holdout.notes) == (0, [])


def test_official_split_keeps_copies_of_its_own_training_videos(leaky_dataset):
    replace_split_info(leaky_dataset, kind="official")
    holdout = select_videos(leaky_dataset, get_training_videos(leaky_dataset))
    assert holdout.is_kept.all()
    assert holdout.notes == [
        "The official split is scored whole, although its train split has copies of 1 of 4 val videos."
    ]


def test_official_split_excludes_every_match_of_a_model_from_other_training_data(leaky_dataset):
    replace_split_info(leaky_dataset, kind="official")
    holdout = select_videos(leaky_dataset, get_training_videos(leaky_dataset, "val/a/new.mp4"))
    assert get_ids(leaky_dataset, holdout.video_indices) == VAL_IDS[2:]


def test_model_without_fingerprints_is_reported(leaky_dataset):
    holdout = select_videos(leaky_dataset, None)
    assert holdout.is_kept.all()
    assert holdout.notes[0].startswith("The model has no fingerprints")


def test_ensemble_with_one_model_without_fingerprints_still_excludes(leaky_dataset):
    holdout = select_videos(leaky_dataset, None, get_training_videos(leaky_dataset))
    assert holdout.excluded_train_count == 1
    assert holdout.notes[1].startswith("A model of the ensemble has no fingerprints")


def test_incomplete_fingerprints_are_reported(leaky_dataset):
    holdout = select_videos(leaky_dataset, get_training_videos(leaky_dataset, is_complete=False))
    assert "started from a model that has no fingerprints" in holdout.notes[1]


def test_split_that_ignores_scenes_is_reported(leaky_dataset):
    replace_split_info(leaky_dataset, known_scene_classes=["a"])
    assert select_videos(leaky_dataset).notes == [KNOWN_SCENES_NOTE]


def test_split_without_an_unshared_video_is_reported(leaky_dataset):
    holdout = select_videos(leaky_dataset, get_training_videos(leaky_dataset, "val/a/new.mp4", "val/b/new.mp4"))
    assert "known scenes only" in holdout.notes[-1]


@pytest.mark.parametrize(
    "options",
    [{"short_side": 48}, {"fps": 12}, {"jpeg_quality": 40}, {"sampling": "sparse", "num_segments": 8}],
    ids=str,
)
def test_fingerprints_survive_a_rename_and_other_frame_options(ray_cluster, tmp_path, options):
    render_videos(tmp_path / "original", {"train": 1, "val": 1})
    original = preprocess(tmp_path / "original", tmp_path / "original_shards")
    for path in (tmp_path / "original").rglob("*.mp4"):
        split, class_name, _ = path.relative_to(tmp_path / "original").parts
        (tmp_path / "copy/val" / class_name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / "copy/val" / class_name / f"was_{split}.mp4")
    render_videos(tmp_path / "copy", {"train": 1}, side=48, frame_count=4)
    copy = preprocess(tmp_path / "copy", tmp_path / "copy_shards", **options)
    kept_ids = get_ids(copy, select_videos(copy, get_training_videos(original)).video_indices)
    assert kept_ids == [f"val/{class_name}/was_val.mp4" for class_name in copy.manifest.classes]


@given(st.lists(st.none() | st.tuples(st.lists(st.integers(0, 5)), st.booleans())))
def test_merge_is_the_sorted_union_and_is_complete_only_if_all_members_are(members):
    def create_member(values, is_complete):
        return TrainingVideos(np.repeat(np.array(values, np.uint8)[:, None], FINGERPRINT_BYTES, axis=1), is_complete)

    merged = merge_training_videos(member and create_member(*member) for member in members)
    values = {value for member in members if member for value in member[0]}
    assert merged.fingerprints.tolist() == [[value] * FINGERPRINT_BYTES for value in sorted(values)]
    assert merged.is_complete == all(member and member[1] for member in members)
