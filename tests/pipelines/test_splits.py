"""`assign_splits` on videos without frames. test_split_updates.py runs the whole pipeline on video files."""

import random
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kinoray.data.descriptors import VideoDescriptors
from kinoray.data.schema import ShardLocation, SplitOptions
from kinoray.errors import UserError
from kinoray.pipelines import groups
from kinoray.pipelines.splits import SplitCandidate, SplitPlan, assign_splits


@pytest.fixture(scope="module", autouse=True)
def numeric_scenes():
    """A scene is a number that matches those within 1. As with real scenes, each link is to the first of a chain."""

    def find_scene_links(descriptors, threshold):
        order = np.argsort(descriptors.scenes)
        chains = np.split(order, np.flatnonzero(np.diff(descriptors.scenes[order]) > 1) + 1)
        return np.array([(chain.min(), index) for chain in chains for index in chain], np.int64).reshape(-1, 2)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(groups, "find_scene_links", find_scene_links)
        patch.setattr(groups, "find_duplicate_links", lambda _: np.empty((0, 2), np.int64))
        yield


def create_video(number, label="a", scene=None, group=None, split=None, video_id=None):
    """Return the video whose content is `number`. By default, it has a scene of its own."""
    scene = 1000 + 10 * number if scene is None else scene
    location = ShardLocation("shard", scene, 1, f"{number}", [], [])
    return SplitCandidate(
        id=video_id or f"{number}.mp4",
        labels=tuple(label.split()),
        source_splits=(split,) if split else (),
        group_values=(group,) if group else (),
        rgb=location,
        size_bytes=number,
    )


def create_scenes(scene_count, video_count, label="a", first_number=0):
    """Return `video_count` videos in each of the scenes 0, 10, 20 and so on, offset by `first_number`."""
    return [
        create_video(first_number + index, label, scene=first_number + 10 * (index // video_count))
        for index in range(scene_count * video_count)
    ]


class Versions:
    """Successive versions of a dataset with the split `options`."""

    def __init__(self, **options):
        self.options = SplitOptions(**options)
        self.result = None

    def publish(self, videos):
        """Split `videos`, and return the splits by id. The splits of several folds are joined by spaces."""

        def read_descriptors(locations):
            scenes = np.array([location.first_batch for location in locations])
            return VideoDescriptors(scenes, scenes)

        source_splits = {split for video in videos for split in video.source_splits} & {"val", "test"}
        known_scene_classes = self.result.known_scene_classes if self.result else []
        plan = SplitPlan(self.options, self.options.num_folds, source_splits, known_scene_classes)
        history = self.result.history if self.result else []
        self.result = assign_splits(videos, history, plan, read_descriptors, {"shard"})
        return {video.id: " ".join(splits) for video, splits in zip(videos, self.result.splits, strict=True)}


def count_splits(videos, **options):
    splits = Versions(**options).publish(videos)
    return Counter((*video.labels, splits[video.id]) for video in videos)


def test_one_fifth_of_each_class_is_selected():
    labels = ["a"] * 100 + ["b"] * 10 + ["c"] * 2 + ["d"]
    counts = count_splits([create_video(number, label) for number, label in enumerate(labels)])
    assert [counts[label, "val"] for label in "abcd"] == [20, 2, 1, 0]


def test_smallest_group_is_selected_if_all_exceed_target():
    videos = [create_video(number, group="ann" if number < 10 else "bob") for number in range(19)]
    assert count_splits(videos)["a", "val"] == 9


def test_fractions_are_options():
    counts = count_splits(create_scenes(20, 5), val_fraction=0.1, test_fraction=0.3)
    assert counts == {("a", "train"): 60, ("a", "val"): 10, ("a", "test"): 30}


def test_val_does_not_favor_small_groups():
    videos = create_scenes(30, 3) + create_scenes(30, 1, first_number=500)
    single_splits = [list(Versions(split_seed=seed).publish(videos).values())[90:] for seed in range(20)]
    assert np.mean(np.array(single_splits) == "val") == pytest.approx(0.2, abs=0.05)


def test_seed_changes_split():
    videos = create_scenes(20, 2)
    assert Versions(split_seed=1).publish(videos) != Versions().publish(videos)


def test_folds_are_stratified_and_share_one_test_split():
    videos = create_scenes(8, 3) + create_scenes(4, 2, "b", first_number=500)
    counts = count_splits(videos, num_folds=3, test_fraction=0.25)
    sides = ["val train train", "train val train", "train train val", "test test test"]
    assert counts == {(label, side): count for label, count in [("a", 6), ("b", 2)] for side in sides}


def test_more_folds_than_groups_is_rejected():
    with pytest.raises(UserError, match="requires at least 4 groups, but the videos form 3"):
        Versions(num_folds=4).publish(create_scenes(3, 5))


def test_source_test_split_gets_automatic_val_split():
    videos = [create_video(number, split="test" if number < 3 else "train") for number in range(13)]
    assert count_splits(videos) == {("a", "test"): 3, ("a", "train"): 8, ("a", "val"): 2}


def test_video_that_user_moves_from_test_to_train_is_not_test():
    versions = Versions(val_fraction=0)
    versions.publish([create_video(0, split="test"), create_video(1, split="train")])
    assert versions.publish([create_video(0, split="train"), create_video(1, split="train")])["0.mp4"] == "train"


def test_source_split_outlives_split_column():
    videos = [create_video(number, split=split) for number, split in enumerate(["val", "val", "test", "train"])]
    versions = Versions()
    expected = versions.publish(videos)
    assert versions.publish([replace(video, source_splits=()) for video in videos]) == expected


class TestKnownScenes:
    @pytest.mark.parametrize("outlier_count", [0, 1])
    def test_fixed_camera_is_split_by_recording(self, outlier_count):
        videos = [create_video(number, scene=0, group=f"person {number // 4}") for number in range(20)]
        videos += [create_video(99)] * outlier_count
        versions = Versions()
        splits = versions.publish(videos)
        assert list(Counter(video.group_values for video in videos[:20] if splits[video.id] == "val").values()) == [4]
        assert versions.result.known_scene_classes == ["a"]
        assert (len(set(versions.result.groups[:20])), len(set(versions.result.split_groups[:20]))) == (1, 5)

    def test_other_classes_are_still_split_by_scene(self):
        videos = create_scenes(5, 4) + create_scenes(1, 10, "b", first_number=500)
        versions = Versions()
        splits = versions.publish(videos)
        assert versions.result.known_scene_classes == ["b"]
        assert len({video.rgb.first_batch for video in videos[:20] if splits[video.id] == "val"}) == 1

    def test_class_with_one_recording_needs_no_fallback(self):
        versions = Versions()
        versions.publish([*create_scenes(5, 4), create_video(99, "b")])
        assert versions.result.known_scene_classes == []

    def test_fallback_applies_if_no_scene_can_be_held_out(self):
        versions = Versions()
        splits = versions.publish([*create_scenes(2, 5), create_video(98, "b", scene=0), create_video(99, "c", 10)])
        assert Counter(splits.values())["val"] == 2
        assert versions.result.known_scene_classes


class TestAddedVideos:
    @pytest.fixture
    def versions(self):
        """Scene 0 is in train and scene 2 in val, so scene 1 joins them."""
        versions = Versions()
        versions.videos = [create_video(number, scene=2 if number == 0 else 0) for number in range(5)]
        assert list(versions.publish(versions.videos).values()) == ["val", "train", "train", "train", "train"]
        return versions

    def test_only_video_that_joins_two_sides_is_unused(self, versions):
        added = [create_video(10, scene=1), create_video(11, scene=-1), create_video(12, scene=3)]
        splits = versions.publish(versions.videos + added)
        assert [splits[video.id] for video in added] == ["unused", "train", "val"]
        assert versions.result.groups[0] != versions.result.groups[1]

    def test_scene_of_removed_training_videos_stays_in_train(self, versions):
        added = [create_video(10, scene=0), *(create_video(number) for number in range(20, 30))]
        assert versions.publish(added)["10.mp4"] == "train"

    def test_replaced_val_file_that_shows_training_scene_is_unused(self, versions):
        replacement = create_video(10, scene=0, video_id="0.mp4")
        assert versions.publish([replacement, *versions.videos[1:]])["0.mp4"] == "unused"

    def test_corrected_group_value_makes_unused_video_usable(self, versions):
        videos = [replace(versions.videos[0], group_values=("ann",)), *versions.videos[1:]]
        assert versions.publish([*videos, create_video(10, scene=0, group="ann")])["10.mp4"] == "unused"
        assert versions.publish([*videos, create_video(10, scene=0, group="bob")])["10.mp4"] == "train"

    def test_val_video_is_unused_while_it_has_conflicting_copy(self, versions):
        copy = create_video(0, "b", scene=2, video_id="copy.mp4")
        splits = versions.publish([*versions.videos, copy])
        assert (splits["0.mp4"], splits["copy.mp4"]) == ("unused", "unused")
        assert versions.publish(versions.videos)["0.mp4"] == "val"

    def test_scene_that_is_already_shared_is_a_training_scene(self):
        videos = create_scenes(5, 2)
        versions = Versions()
        versions.publish(
            [replace(video, source_splits=("val" if video is videos[0] else "train",)) for video in videos]
        )
        assert versions.publish([*videos, create_video(99, scene=0)])["99.mp4"] == "train"


VIDEO_FIELDS = st.tuples(
    st.sampled_from(["a", "b", "c", "a b"]), st.integers(0, 60), st.sampled_from([None] * 6 + ["Bob", " bob", "Ann"])
)
VIDEOS = st.lists(VIDEO_FIELDS, min_size=8, max_size=40).map(
    lambda rows: [create_video(number, *fields) for number, fields in enumerate(rows)]
)
OPTIONS = st.sampled_from([{}, {"test_fraction": 0.2}, {"num_folds": 2}, {"split_seed": 1, "val_fraction": 0.4}])


def publish_or_reject(versions, videos):
    """Return the splits, or None after one of the two documented errors."""
    try:
        return versions.publish(videos)
    except UserError as error:
        if "--resplit" not in str(error) and "--num-folds" not in str(error):
            raise
        return None


def assert_no_leak(videos, splits, known_scene_videos):
    """Check every pair of videos, independently of the groups that `assign_splits` reports."""
    used_videos = [video for video in videos if "unused" not in splits[video.id]]
    for first in used_videos:
        for second in used_videos:
            first_values, second_values = (
                {value.strip().lower() for value in video.group_values} for video in (first, second)
            )
            ignores_scene = {first.size_bytes, second.size_bytes} & known_scene_videos
            shares_scene = abs(first.rgb.first_batch - second.rgb.first_batch) <= 1 and not ignores_scene
            if shares_scene or first_values & second_values:
                assert splits[first.id] == splits[second.id]


@given(VIDEOS)
def test_every_class_keeps_a_training_video(videos):
    splits = Versions(test_fraction=0.3).publish(videos)
    trained_labels = {label for video in videos if splits[video.id] == "train" for label in video.labels}
    assert trained_labels == {label for video in videos for label in video.labels}


@given(VIDEOS, OPTIONS)
def test_split_is_independent_of_paths_and_order(videos, options):
    moved_videos = [replace(video, id=f"other/{len(videos) - index}.avi") for index, video in enumerate(videos)]
    splits = publish_or_reject(Versions(**options), videos) or {}
    moved_splits = publish_or_reject(Versions(**options), moved_videos[::-1]) or {}
    assert list(moved_splits.values())[::-1] == list(splits.values())


@settings(max_examples=150)
@given(VIDEOS, OPTIONS, st.integers(0, 2**32))
def test_updates_never_change_a_split_or_leak(all_videos, options, seed):
    """Each update removes, adds, restores, renames, trims, relabels and regroups videos at random."""
    all_videos = [replace(video, id=f"{video.id}#t=0,1") for video in all_videos]
    rng = random.Random(seed)
    versions = Versions(**options)
    known_scene_videos = set()
    earlier_splits = defaultdict(set)  # by the video's size, which no update changes
    for update in range(5):
        indices = rng.sample(range(len(all_videos)), rng.randint(4, len(all_videos)))
        for index in indices[:3]:
            video = all_videos[index]
            edits = [
                {"labels": (rng.choice("abc"),)},
                {"group_values": (rng.choice(["Bob", "Eve", "EVE"]),)},
                {"id": f"{update}/{video.id}"},
                {"id": f"{video.id}1", "rgb": replace(video.rgb, checksum=f"{video.rgb.checksum}+")},
            ]
            all_videos[index] = replace(video, **rng.choice(edits))
        videos = [all_videos[index] for index in indices]
        splits = publish_or_reject(versions, videos)
        if splits is None:
            return
        known_scene_classes = set(versions.result.known_scene_classes)
        known_scene_videos |= {video.size_bytes for video in videos if known_scene_classes & set(video.labels)}
        assert_no_leak(videos, splits, known_scene_videos)
        for video in videos:
            if "unused" not in splits[video.id]:
                earlier_splits[video.size_bytes].add(splits[video.id])
        assert all(len(video_splits) == 1 for video_splits in earlier_splits.values())
