import shlex
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import cv2
import pytest

from kinoray.cli.main import main
from kinoray.data.dataset import Dataset
from kinoray.data.sampling import sample_test_frames
from kinoray.errors import UserError
from kinoray.locking import OutputKind, lock_output_directory
from kinoray.storage import StoragePath
from tests.support.datasets import get_failures, get_splits, preprocess, preprocess_with_stderr
from tests.support.media import decode_rgb, encode_video, get_frame_indices, make_indexed_frames
from tests.support.training import create_job, load_batch, make_tsm_config

pytestmark = pytest.mark.usefixtures("ray_cluster")


def copy_unsplit_videos(video_directory, parent):
    """Copy 16 videos, in four class directories and without splits, and return their directory."""
    return Path(shutil.copytree(video_directory / "train", parent / "videos"))


def get_rgb_shards(dataset):
    return {video.id: video.entry.rgb.shard for video in dataset}


def read_frame_indices(video, stream, indices):
    """Return the indices that `make_indexed_frames` encoded in the images."""
    return get_frame_indices([decode_rgb(jpeg) for jpeg in video.read_images(stream, indices)])


@pytest.fixture
def source(video_directory, tmp_path):
    return copy_unsplit_videos(video_directory, tmp_path)


class TestSourceWithInvalidFiles:
    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, video_directory, tmp_path_factory):
        directory = tmp_path_factory.mktemp("invalid")
        source = copy_unsplit_videos(video_directory, directory)
        (source / "up/empty.mp4").touch()
        (source / "up/text.avi").write_text("not a video")
        (source / "up/dangling.mp4").symlink_to("missing.mp4")
        dataset, stderr = preprocess_with_stderr(source, directory / "out")
        return SimpleNamespace(source=source, dataset=dataset, stderr=stderr)

    def test_manifest_lists_failure_reasons(self, run):
        assert get_failures(run.dataset) == {
            "up/empty.mp4": "the file is empty",
            "up/dangling.mp4": "No such file or directory",
            "up/text.avi": "it is not a video file, or is too damaged to open",
        }

    def test_failures_are_reported(self, run):
        assert "3 videos failed" in run.stderr

    def test_valid_videos_get_stratified_split(self, run):
        counts = Counter((video_id.split("/")[0], split) for video_id, split in get_splits(run.dataset).items())
        classes = run.dataset.manifest.classes
        assert counts == {(name, "train"): 3 for name in classes} | {(name, "val"): 1 for name in classes}

    def test_created_split_is_reported(self, run):
        assert "Automatic stratified split: 12 train, 4 val" in run.stderr

    def test_digest_is_reproducible(self, run, tmp_path):
        assert preprocess(run.source, tmp_path / "out").manifest.digest == run.dataset.manifest.digest


def test_dataset_is_not_published_if_most_videos_fail(tmp_path):
    encode_video(tmp_path / "videos/a/1.mp4", make_indexed_frames(2))
    (tmp_path / "videos/a/2.mp4").touch()
    (tmp_path / "videos/a/3.mp4").touch()
    with pytest.raises(UserError, match="2 of 3 videos failed"):
        preprocess(tmp_path / "videos", tmp_path / "out")
    with pytest.raises(UserError, match="is incomplete"):
        Dataset(tmp_path / "out")


class TestIncrementalUpdate:
    @pytest.fixture(scope="class")
    @classmethod
    def versions(cls, video_directory, tmp_path_factory):
        """Three versions of a dataset: the original, one after the source changed, and one with flow added."""
        directory = tmp_path_factory.mktemp("update")
        source = copy_unsplit_videos(video_directory, directory)
        out = directory / "out"
        original = preprocess(source, out, short_side=32)
        original_jpeg = bytes(original[0].read_images("rgb", [0])[0])
        (source / "up/003.mp4").unlink()
        encode_video(source / "down/000.mp4", make_indexed_frames(5))
        encode_video(source / "aaa/new.mp4", make_indexed_frames(7))
        updated, update_stderr = preprocess_with_stderr(source, out)
        return SimpleNamespace(
            source=source,
            out=out,
            original=original,
            original_jpeg=original_jpeg,
            updated=updated,
            update_stderr=update_stderr,
            with_flow=preprocess(source, out, flow="dis"),
        )

    def test_only_new_and_changed_videos_are_decoded(self, versions):
        assert "Decoding 2 videos (14 more already stored)" in versions.update_stderr
        rewritten = get_rgb_shards(versions.updated).items() - get_rgb_shards(versions.original).items()
        assert {video_id for video_id, _ in rewritten} == {"aaa/new.mp4", "down/000.mp4"}

    def test_index_has_updated_lengths_and_labels(self, versions):
        entries = [video.entry for video in versions.updated]
        assert [(entry.frame_count, entry.labels) for entry in entries[:3]] == [(7, [0]), (5, [1]), (12, [1])]

    def test_omitted_option_is_inherited(self, versions):
        assert {video.entry.height for video in versions.updated} == {32}

    def test_deleted_video_is_removed(self, versions):
        assert "up/003.mp4" not in get_splits(versions.updated)

    def test_existing_videos_keep_their_split(self, versions):
        original_splits = get_splits(versions.original)
        del original_splits["up/003.mp4"]
        assert original_splits.items() <= get_splits(versions.updated).items()

    def test_previous_version_stays_readable(self, versions):
        previous = Dataset(versions.out, versions.original.manifest.digest)
        assert previous[0].read_images("rgb", [0]) == [versions.original_jpeg]

    def test_adding_flow_reuses_rgb_shards(self, versions):
        assert get_rgb_shards(versions.with_flow) == get_rgb_shards(versions.updated)

    def test_flow_has_one_field_per_frame_pair(self, versions):
        assert [video.get_length("flow") for video in versions.with_flow][:3] == [6, 4, 11]

    def test_unchanged_source_gives_same_manifest(self, versions):
        assert preprocess(versions.source, versions.out).manifest == versions.with_flow.manifest

    @pytest.mark.parametrize(
        ("options", "message"),
        [({"short_side": 40}, "--short-side was 32, now 40"), ({"flow": "tvl1"}, "--flow was dis")],
    )
    def test_changed_option_is_rejected(self, versions, options, message):
        with pytest.raises(UserError, match=message):
            preprocess(versions.source, versions.out, **options)


def test_renamed_videos_keep_their_split(source, tmp_path):
    expected_splits = {}
    for video_id, split in get_splits(preprocess(source, tmp_path / "out")).items():
        new_id = video_id.replace("/", "/new ")
        (source / video_id).rename(source / new_id)
        expected_splits[new_id] = split
    assert get_splits(preprocess(source, tmp_path / "out")) == expected_splits


def test_deleted_shard_is_rebuilt(dataset, video_directory, tmp_path):
    out = Path(shutil.copytree(dataset.directory.uri, tmp_path / "out"))
    (out / "shards" / dataset[0].entry.rgb.shard).unlink()
    rebuilt = preprocess(video_directory, out)
    assert rebuilt.manifest.digest == dataset.manifest.digest
    assert all(map(rebuilt.is_shard_intact, rebuilt.manifest.shards))


class TestSubsampledDataset:
    @pytest.fixture(scope="class")
    @classmethod
    def datasets(cls, tmp_path_factory):
        """A dataset for each `--sampling` but all."""
        directory = tmp_path_factory.mktemp("subsampled")
        source = directory / "my videos"  # The space tests the quoting of the suggested command.
        for index, name in enumerate(("a/1.mp4", "a/2.mp4", "b/1.mkv", "b/2.mkv")):
            encode_video(source / name, make_indexed_frames(57 + index))
        return {
            protocol: preprocess(source, directory / protocol, sampling=protocol, num_segments=4, short_side=24)
            for protocol in ("sparse", "twice", "dense")
        }

    @pytest.mark.parametrize("protocol", ["sparse", "twice", "dense"])
    def test_test_frames_are_stored(self, datasets, protocol):
        for video in datasets[protocol]:
            indices = sample_test_frames(protocol, video.entry.frame_count, 4).ravel().tolist()
            assert read_frame_indices(video, "rgb", indices) == indices

    @pytest.mark.parametrize("protocol", ["sparse", "twice", "dense"])
    def test_most_frames_are_omitted(self, datasets, protocol):
        assert max(video.entry.rgb.image_count for video in datasets[protocol]) <= 24

    @pytest.mark.parametrize(("stored", "sampling"), [("sparse", "sparse"), ("twice", "sparse"), ("dense", "dense")])
    def test_supported_sampling_loads_training_batches(self, datasets, stored, sampling, tmp_path):
        inputs, _ = load_batch(create_job(make_tsm_config(datasets[stored], tmp_path, sampling=sampling)), step=0)
        assert inputs["clips"].shape == (4, 4, 32, 32, 3)

    @pytest.mark.parametrize(("stored", "sampling"), [("sparse", "sparse"), ("twice", "sparse"), ("dense", "dense")])
    @pytest.mark.parametrize("options", [{"num_segments": 8}, {"modality": "RGBDiff"}])
    def test_other_clip_format_is_rejected(self, datasets, stored, sampling, options, tmp_path):
        with pytest.raises(UserError, match="stores only"):
            create_job(make_tsm_config(datasets[stored], tmp_path, sampling=sampling, **options))

    @pytest.mark.parametrize(("stored", "sampling"), [("sparse", "dense"), ("twice", "dense"), ("dense", "sparse")])
    def test_other_sampling_is_rejected(self, datasets, stored, sampling, tmp_path):
        with pytest.raises(UserError, match="stores only"):
            create_job(make_tsm_config(datasets[stored], tmp_path, sampling=sampling))

    def test_suggested_command_creates_usable_dataset(self, datasets, tmp_path):
        with pytest.raises(UserError) as error:
            create_job(make_tsm_config(datasets["sparse"], tmp_path, sampling="dense"))
        _, *arguments = shlex.split(str(error.value).splitlines()[-1])
        main(arguments)
        complete_dataset = Dataset(f"{datasets['sparse'].directory.uri}-all")
        job = create_job(make_tsm_config(complete_dataset, tmp_path, sampling="dense"))
        assert job.model.metadata.frame_config.short_side == 24


class TestLabelTableWithSpansAndGroups:
    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, tmp_path_factory):
        directory = tmp_path_factory.mktemp("table")
        source = directory / "videos"
        lines = ["path,label,start,end,group"]
        for index in range(5):
            encode_video(source / f"{index}.mp4", make_indexed_frames(30 + index, width=48 + 2 * index))
            lines += [f"{index}.mp4,x,0,1,person{index}", f"{index}.mp4,y,2,3,person{index}"]
        lines.append("9.mp4,z,,,")
        labels_path = directory / "labels.csv"
        labels_path.write_text("\n".join(lines))
        dataset, stderr = preprocess_with_stderr(source, directory / "out", labels=str(labels_path), fps=5)
        return SimpleNamespace(source=source, dataset=dataset, stderr=stderr)

    def test_video_id_includes_span(self, run):
        assert run.dataset[1].id == "0.mp4#t=2,3"

    def test_span_is_cut_and_resampled(self, run):
        assert read_frame_indices(run.dataset[1], "rgb", range(5)) == [20, 22, 24, 26, 28]

    def test_validation_split_is_one_group(self, run):
        val_ids = [video_id for video_id, split in get_splits(run.dataset).items() if split == "val"]
        assert len({video_id.partition("#")[0] for video_id in val_ids}) == 1

    def test_missing_file_is_listed_as_failure(self, run):
        assert list(get_failures(run.dataset)) == ["9.mp4"]

    def test_class_without_training_video_is_reported(self, run):
        assert "1 class without a training video: z" in run.stderr

    def test_labels_option_is_inherited(self, run):
        assert preprocess(run.source, run.dataset.directory.uri).manifest == run.dataset.manifest


def test_classes_option_is_inherited_when_other_annotation_options_are_given(tmp_path):
    for index in range(2):
        encode_video(tmp_path / f"videos/{index}.mp4", make_indexed_frames(2 + index))
    labels_path = tmp_path / "labels.csv"
    labels_path.write_text("path,label\n0.mp4,0\n1.mp4,1")
    classes_path = tmp_path / "classes.txt"
    classes_path.write_text("walk\nrun")
    successive_options = [
        {"labels": str(labels_path), "classes": str(classes_path)},
        {"labels": str(labels_path)},
        {"layout": "table"},
    ]
    for options in successive_options:
        assert preprocess(tmp_path / "videos", tmp_path / "out", **options).manifest.classes == ["walk", "run"]


def test_duplicate_across_splits_is_reported(tmp_path):
    for name, frame_count in {"train/a/1.mp4": 3, "train/a/2.mp4": 4, "val/a/copy.mp4": 4}.items():
        encode_video(tmp_path / "videos" / name, make_indexed_frames(frame_count))
    _, stderr = preprocess_with_stderr(tmp_path / "videos", tmp_path / "videos/shards")
    assert "train/a/2.mp4 = val/a/copy.mp4" in stderr


class TestImageSequenceWithFlow:
    @pytest.fixture(scope="class")
    @classmethod
    def dataset(cls, tmp_path_factory):
        source = tmp_path_factory.mktemp("frames")
        (source / "clip").mkdir()
        for index, frame in enumerate(make_indexed_frames(11), 1):
            # The offsets add 10 and 20 to the index that the image encodes.
            images = {"img": frame, "flow_x": frame[..., 0] + 40, "flow_y": frame[..., 0] + 80}
            for prefix, image in images.items():
                cv2.imwrite(str(source / f"clip/{prefix}_{index:05}.jpg"), image)
        (source / "train_list.txt").write_text("clip 11 0\n")
        return preprocess(source, tmp_path_factory.mktemp("out"), short_side=16)

    def test_precomputed_flow_is_detected(self, dataset):
        assert dataset.manifest.frame_config.flow == "given"
        assert dataset[0].get_length("flow") == 11

    def test_flow_components_are_interleaved(self, dataset):
        assert read_frame_indices(dataset[0], "flow", [0, 1, 20, 21]) == [10, 20, 20, 30]

    def test_flow_is_resized_with_frames(self, dataset):
        (jpeg,) = dataset[0].read_images("flow", [0])
        assert dataset[0].size == (24, 16)
        assert decode_rgb(jpeg).shape == (16, 24, 3)


@pytest.mark.parametrize(
    ("out", "message"),
    [("user", "contains other files"), ("user/manifest.json", "is a file"), (".", "contains the source videos")],
)
def test_out_with_user_files_is_rejected_and_unchanged(source, tmp_path, out, message):
    (tmp_path / "user").mkdir()
    (tmp_path / "user/manifest.json").write_text("user data")
    with pytest.raises(UserError, match=message):
        preprocess(source, tmp_path / out)
    assert [file.read_text() for file in (tmp_path / "user").iterdir()] == ["user data"]


def test_locked_out_is_rejected(source, tmp_path):
    out = StoragePath.parse(tmp_path / "out")
    with lock_output_directory(out, OutputKind.DATASET), pytest.raises(UserError, match="Another job"):
        preprocess(source, out.uri)
