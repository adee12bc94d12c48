"""Groups and splits of video files, through `preprocess` and across the versions of a dataset."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from kinoray.cli.main import main
from kinoray.data.dataset import Dataset
from kinoray.data.schema import KNOWN_SCENES_NOTE
from kinoray.data.writer import write_table
from kinoray.errors import UserError
from kinoray.pipelines import preprocess as preprocess_module
from tests.support.datasets import get_splits, preprocess, preprocess_with_stderr
from tests.support.media import encode_video, render_gaze_videos, render_scene

CLASSES = ("jump", "run")
PATHS = [f"{label}/{index}.mp4" for label in CLASSES for index in range(5)]


class Project:
    """A directory of videos, and the dataset that is built from it."""

    def __init__(self, directory):
        self.source = directory / "videos"
        self.out = directory / "out"
        self.stderr = ""

    def preprocess(self, **options):
        """Update the dataset, and return the splits by id."""
        dataset, self.stderr = preprocess_with_stderr(self.source, self.out, **options)
        return get_splits(dataset)

    def write_labels(self, extra_columns="", get_cells=lambda path: ""):
        rows = [f"{path},{path.partition('/')[0]},{get_cells(path)}" for path in PATHS]
        (self.source / "labels.csv").write_text("\n".join([f"path,label,{extra_columns}", *rows]))

    def downgrade(self, splits):
        """Rewrite the dataset in format version 1, with `splits` by id."""
        dataset = Dataset(self.out)
        index = dataset.index.drop_columns(["group", "split_group", "duplicate_set"])
        index = index.set_column(2, "splits", pa.array([[splits[video_id]] for video_id in index["id"].to_pylist()]))
        fields = dataset.manifest.to_json() | {"format_version": 1}
        del fields["split"]
        write_table(dataset.directory / f"versions/{dataset.manifest.digest}.arrow", index)
        for path in (self.out / "manifest.json", Path(dataset.get_version_path().uri)):
            path.write_text(json.dumps(fields))
        shutil.rmtree(self.out / "history")


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    """A project with ten videos of 2 seconds in two classes, each with its own scene."""
    project = Project(tmp_path_factory.mktemp("template"))
    for scene, path in enumerate(PATHS):
        encode_video(project.source / path, render_scene(scene))
    project.preprocess()
    return project.source.parent


@pytest.fixture
def project(template_directory, tmp_path):
    """A copy of the template. The files keep their modification times, so they are not decoded again."""
    return Project(shutil.copytree(template_directory, tmp_path / "project"))


@pytest.fixture
def original_splits(project):
    return get_splits(Dataset(project.out))


def list_ids(splits, split):
    return [video_id for video_id, video_split in splits.items() if video_split == split]


def test_class_that_is_removed_and_restored_keeps_its_splits(project, original_splits, tmp_path):
    (project.source / "run").rename(tmp_path / "run")
    project.preprocess()
    (tmp_path / "run").rename(project.source / "run")
    # Without its val video, a class that had lost its history would get another one.
    (project.source / list_ids(original_splits, "val")[1]).unlink()
    assert project.preprocess().items() < original_splits.items()


def test_changed_span_keeps_its_split(project):
    project.write_labels("start,end", lambda _: "0,1.5")
    splits = project.preprocess(resplit=True, split_seed=3)
    project.write_labels("start,end", lambda _: "0,1.75")
    assert project.preprocess() == {video_id.replace("1.5", "1.75"): split for video_id, split in splits.items()}


def test_split_does_not_depend_on_paths_or_frame_options(project, original_splits, tmp_path):
    for index, path in enumerate(PATHS):
        new_path = tmp_path / "other/parent" / Path(path).with_stem(f"clip {20 - index}")
        new_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(project.source / path, new_path)
    splits = get_splits(preprocess(tmp_path / "other", tmp_path / "other_out", short_side=48))
    expected_names = {f"clip {20 - PATHS.index(path)}" for path in list_ids(original_splits, "val")}
    assert {Path(video_id).stem for video_id in list_ids(splits, "val")} == expected_names


class TestAddedGroupColumn:
    @pytest.fixture
    def groups(self, project, original_splits):
        """Write a group column that joins a val video and a training video, in two spellings, and return both."""
        groups = {list_ids(original_splits, "val")[0]: "Bob", list_ids(original_splits, "train")[0]: " bob"}
        project.write_labels("group", lambda path: groups.get(path, ""))
        return groups

    def test_contradiction_is_rejected_and_publishes_nothing(self, project, groups, original_splits):
        with pytest.raises(UserError, match=r"1 new or changed group: “[Bb]ob”.*--resplit"):
            project.preprocess()
        assert get_splits(Dataset(project.out)) == original_splits

    def test_resplit_publishes_lasting_split(self, project, groups):
        splits = project.preprocess(resplit=True)
        assert len({splits[path] for path in groups}) == 1
        assert list_ids(splits, "val")
        (project.source / PATHS[-1]).unlink()
        assert project.preprocess().items() < splits.items()

    def test_consistent_groups_are_accepted(self, project, original_splits):
        project.write_labels("group", original_splits.get)
        assert project.preprocess() == original_splits
        assert len(np.unique(Dataset(project.out).get_group_ids())) == 2


class TestFileInTwoClasses:
    @pytest.fixture
    def copies(self, project, original_splits):
        val_id = list_ids(original_splits, "val")[0]
        shutil.copy(project.source / val_id, project.source / "run/copy.mp4")
        return [val_id, "run/copy.mp4"]

    @pytest.mark.parametrize(("resplit", "expected_split"), [(False, "unused"), (True, "train")])
    def test_copies_are_reported_and_not_validated_on(self, project, copies, resplit, expected_split):
        splits = project.preprocess(resplit=resplit)
        assert [splits[video_id] for video_id in copies] == [expected_split] * 2
        assert f"different labels: {' = '.join(copies)}. They are kept out of val" in project.stderr

    def test_inspect_lists_duplicates(self, project, copies, run_json, capsys):
        project.preprocess()
        assert run_json("inspect", project.out)["duplicates"] == [copies]
        main(["inspect", str(project.out)])
        assert f"1 video with duplicates:\n  {copies[0]}: {copies[1]}" in capsys.readouterr().out


def test_val_split_that_lacks_classes_is_reported(project):
    rows = [
        f"{path},{label},{'val' if index == 0 else 'train'}"
        for index, (path, label) in enumerate(zip(PATHS, "aaaabbbccc", strict=True))
    ]
    (project.source / "labels.csv").write_text("\n".join(["path,label,split", *rows]))
    project.preprocess()
    assert "2 classes without a val video, which val scores therefore do not cover: b, c." in project.stderr


def test_user_split_that_shares_group_is_kept_and_reported(project):
    cells = {PATHS[0]: "val,Bob", PATHS[1]: "train,bob", PATHS[-1]: "val,ann"}
    project.write_labels("split,group", lambda path: cells.get(path, "train,"))
    assert list_ids(project.preprocess(), "val") == [PATHS[0], PATHS[-1]]
    assert f"by 1 of 2 val and test videos: {PATHS[0]} with {PATHS[1]}" in project.stderr
    assert Dataset(project.out).manifest.split_kind == "user"


def test_added_video_that_joins_two_sides_is_reported(project, original_splits):
    val_id = list_ids(original_splits, "val")[0]
    project.write_labels("group", lambda path: "ann" if path == val_id else "")
    encode_video(project.source / "new.mp4", render_scene(PATHS.index(list_ids(original_splits, "train")[0]), take=1))
    with (project.source / "labels.csv").open("a") as file:
        file.write("\nnew.mp4,run,ann")
    assert project.preprocess() == original_splits | {"new.mp4": "unused"}
    assert "therefore unused: new.mp4. For a fresh split, add --resplit." in project.stderr


def test_unchanged_source_is_not_grouped_again(project, original_splits, monkeypatch):
    monkeypatch.delattr(preprocess_module, "assign_splits")
    assert project.preprocess() == original_splits


def test_deleted_index_is_rebuilt_with_same_splits(project, original_splits):
    (project.source / list_ids(original_splits, "val")[0]).unlink()
    splits = project.preprocess()
    for path in project.out.glob("versions/*.arrow"):
        path.unlink()
    assert project.preprocess() == splits


class TestOptions:
    def test_folds_are_remembered(self, project):
        project.preprocess(num_folds=5, resplit=True)
        project.preprocess(resplit=True)
        dataset = Dataset(project.out)
        val_indices = [dataset.get_split_indices("val", fold).tolist() for fold in range(1, 6)]
        assert sorted(index for indices in val_indices for index in indices) == list(range(10))
        assert {len(indices) for indices in val_indices} == {2}

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"val_fraction": 0.3}, "--val-fraction was 0.2, now 0.3. Add --resplit"),
            ({"val_fraction": 0.3, "num_folds": 3, "resplit": True}, "--val-fraction does not apply with --num-folds"),
            ({"test_fraction": 0.8, "resplit": True}, "leave no training videos"),
        ],
    )
    def test_invalid_options_are_rejected(self, project, options, message):
        with pytest.raises(UserError, match=message):
            project.preprocess(**options)

    @pytest.mark.parametrize("options", [{"num_folds": 2}, {"val_fraction": 0.5}, {"test_fraction": 0.1}])
    def test_option_cannot_override_user_split(self, project, options):
        project.write_labels("split", lambda path: {PATHS[0]: "val", PATHS[1]: "test"}.get(path, "train"))
        with pytest.raises(UserError, match="defines its own"):
            project.preprocess(resplit=True, **options)


class TestSplitFromFormat1:
    @pytest.fixture
    def old_splits(self, project):
        """A split that separates two takes of one scene, and validates on a copy with another label."""
        encode_video(project.source / "jump/take.mp4", render_scene(0, take=1))
        shutil.copy(project.source / PATHS[1], project.source / "run/copy.mp4")
        splits = dict.fromkeys(project.preprocess(), "train") | {"jump/take.mp4": "val", "run/copy.mp4": "val"}
        project.downgrade(splits)
        return splits

    def test_split_is_kept_and_reported(self, project, old_splits):
        assert Dataset(project.out).get_group_ids() is None
        assert project.preprocess() == old_splits
        assert f"jump/take.mp4 with {PATHS[0]}" in project.stderr
        assert "add --resplit" in project.stderr
        (project.source / PATHS[-1]).unlink()
        assert project.preprocess().items() < old_splits.items()

    def test_added_group_column_is_checked(self, project, original_splits):
        project.downgrade(original_splits)
        project.write_labels("group", lambda _: "ann")
        with pytest.raises(UserError, match="--resplit"):
            project.preprocess()


def test_clips_of_one_scene_are_on_one_side(tmp_path):
    for scene in range(5):
        for take in range(4):
            encode_video(tmp_path / f"videos/{CLASSES[take % 2]}/{scene}-{take}.mp4", render_scene(scene, take))
    dataset = preprocess(tmp_path / "videos", tmp_path / "out")
    val_scenes = Counter(Path(video_id).name[0] for video_id in list_ids(get_splits(dataset), "val"))
    assert list(val_scenes.values()) == [4]
    assert not dataset.manifest.has_known_scenes_only


def test_fixed_camera_is_split_with_note(tmp_path):
    for take, path in enumerate(PATHS):
        encode_video(tmp_path / "videos" / path, render_scene(0, take))
    dataset, stderr = preprocess_with_stderr(tmp_path / "videos", tmp_path / "out")
    assert len(dataset.get_split_indices("val")) == 2
    assert KNOWN_SCENES_NOTE in stderr


def test_gaze_dataset_gets_folds(tmp_path):
    source = render_gaze_videos(tmp_path / "videos", {f"{index}.mp4": 4 for index in range(4)})
    dataset = preprocess(source, tmp_path / "out", num_folds=2)
    assert [len(dataset.get_gaze_indices("val", fold)) for fold in (1, 2)] == [2, 2]
