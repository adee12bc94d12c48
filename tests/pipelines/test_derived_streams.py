"""Gaze annotations, from their source files into a dataset."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from kinoray.annotations.gaze import render_saliency_map
from kinoray.annotations.listing import list_videos
from kinoray.config.train import SaliencyTrainConfig
from kinoray.data.gaze import get_fixated_frames, read_fixations, read_saliency_map
from kinoray.data.sampling import SampleSpec
from kinoray.data.window_spec import WindowSpec
from kinoray.errors import UserError
from kinoray.storage import StoragePath
from kinoray.tasks.saliency import SaliencyTask
from tests.support.datasets import get_failures, preprocess
from tests.support.media import (
    decode_rgb,
    encode_video,
    render_gaze_videos,
    render_moving_spot,
    write_gaze_images,
    write_images,
)

pytestmark = pytest.mark.usefixtures("ray_cluster")

SOURCE_FPS = 10


def locate_bright_spot(image):
    """Return the centroid of the brightest region, as fractions of the width and height."""
    gray = image.mean(axis=2) if image.ndim == 3 else image
    centroid = np.argwhere(gray > 0.7 * gray.max()).mean(axis=0) + 0.5
    return (centroid / gray.shape)[::-1]


class TestRotatedResizedAndResampledVideo:
    @pytest.fixture(scope="class", params=[("table", 4), ("maps", 25)], ids=["table", "maps"])
    @classmethod
    def run(cls, request, tmp_path_factory):
        """Three seconds of a moving spot, with its positions as a fixation table or as directories of maps."""
        layout, fps = request.param
        source = tmp_path_factory.mktemp(layout)
        frames, positions = render_moving_spot(3 * SOURCE_FPS, height=96, width=64)
        rotated_frames = [np.ascontiguousarray(np.rot90(frame, -1)) for frame in frames]
        encode_video(source / "a.mp4", rotated_frames, configure_stream=lambda stream: stream.set_display_rotation(90))
        if layout == "table":
            lines = [f"a.mp4,1,{index / SOURCE_FPS},0.1,{x},{y}" for index, (x, y) in enumerate(positions)]
            (source / "gaze.csv").write_text("\n".join(["video,viewer,start_s,duration_s,x,y", *lines]))
        else:
            write_gaze_images(source / "a", positions, 96, 64)
        dataset = preprocess(source, tmp_path_factory.mktemp("out"), fps=fps, short_side=32)
        (video,) = dataset
        return SimpleNamespace(dataset=dataset, video=video, fps=fps, positions=positions)

    @staticmethod
    def load_samples(dataset, flip):
        """Return the last frame and the target of 20 training samples."""
        spec = WindowSpec(num_frames=8, height=32, width=64)
        task = SaliencyTask(dataset, spec, SaliencyTrainConfig(flip=flip, val_clips=1))
        samples = []
        for seed in range(20):
            window = np.empty(spec.window_shape, np.uint8)
            target = task.load_sample(SampleSpec(0, (seed,)), {"clips": window})
            samples.append((window[-1], target))
        return samples

    def test_every_stored_frame_has_gaze(self, run):
        assert run.video.size == (32, 48)
        assert run.video.entry.frame_count == 3 * run.fps
        assert run.video.entry.fixation_runs == [0, 3 * run.fps]

    def test_fixations_are_those_of_source_frame(self, run):
        for frame_index in range(3 * run.fps):
            fixations = read_fixations(run.video, frame_index)
            assert fixations.size == (64, 96)
            assert fixations.points.tolist() == [list(run.positions[frame_index * SOURCE_FPS // run.fps])]

    def test_saliency_maps_align_with_frames(self, run):
        for frame_index, jpeg in enumerate(run.video.iterate_frames()):
            map_center = locate_bright_spot(read_saliency_map(run.video, frame_index))
            np.testing.assert_allclose(map_center, locate_bright_spot(decode_rgb(jpeg)), atol=0.02)

    def test_augmented_targets_align_with_inputs(self, run):
        for frame, target in self.load_samples(run.dataset, flip=True):
            np.testing.assert_allclose(locate_bright_spot(target), locate_bright_spot(frame), atol=0.03)

    def test_about_half_of_samples_are_flipped(self, run):
        pairs = zip(self.load_samples(run.dataset, flip=True), self.load_samples(run.dataset, flip=False), strict=True)
        assert 5 <= sum(not np.array_equal(target, unflipped) for (_, target), (_, unflipped) in pairs) <= 15


class TestDHF1KLayout:
    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, tmp_path_factory):
        """Videos 2 to 5 have annotations that do not match them, and test video 701 has none."""
        source = tmp_path_factory.mktemp("dhf1k")
        annotations = source / "annotation"
        frames, positions = render_moving_spot(6)
        for number in (1, 2, 3, 4, 5, 6, 600, 601, 701):
            encode_video(source / f"video/{number:03}.AVI", frames, "mpeg4")
        for number in (1, 4, 6, 600, 601):
            write_gaze_images(annotations / f"{number:04}", [None, *positions[1:3], None, None, positions[5]])
        write_gaze_images(annotations / "0002", positions[:5])
        write_gaze_images(annotations / "0003", [*positions, positions[0]])
        for kind in ("maps", "fixation"):
            (annotations / f"0004/{kind}/0003.png").rename(annotations / f"0004/{kind}/0007.png")
        write_gaze_images(annotations / "0005", [(3, 3)] * 6, 80, 48)
        dataset = preprocess(source, tmp_path_factory.mktemp("out"))
        return SimpleNamespace(source=source, dataset=dataset, positions=positions)

    def test_videos_with_mismatched_annotations_fail(self, run):
        assert get_failures(run.dataset) == {
            "video/002.AVI": "it has 6 frames and 5 maps",
            "video/003.AVI": "it has 6 frames and 7 maps",
            "video/004.AVI": "its frames and maps are numbered differently, starting at 0004.png",
            "video/005.AVI": "it is displayed as 80×48 but its maps are 48×80. "
            "Rotate the maps to match the displayed video",
        }

    def test_splits_follow_video_numbers(self, run):
        videos = [(video.entry.splits[0], video.entry.gaze is not None) for video in run.dataset]
        assert videos[2:] == [("train", True), ("val", True), ("test", False)]

    def test_frames_without_fixations_are_excluded(self, run):
        assert get_fixated_frames(run.dataset[0]).tolist() == [1, 2, 5]

    def test_inspect_counts_gaze_frames(self, run, run_json):
        description = run_json("inspect", run.dataset.directory.uri, "--verify")
        assert (description["frames_with_fixations"], description["frames_without_fixations"]) == (12, 12)

    def test_contact_sheet_shows_gaze_videos(self, run, run_json, tmp_path):
        run_json("inspect", run.dataset.directory.uri, "--sheet", tmp_path / "sheet.png")
        assert cv2.imread(str(tmp_path / "sheet.png")).std() > 20

    def test_score_uses_only_fixated_frames(self, run, run_json, tmp_path):
        maps = [render_saliency_map(np.array([position]), (80, 48), 3) for position in run.positions]
        write_images(tmp_path / "predicted/001", maps)
        scores = run_json("score", tmp_path / "predicted", run.dataset.directory.uri)
        assert (scores["frames"], scores["frames_without_fixations"]) == (3, 3)
        assert scores["cc"] == pytest.approx(1)

    def test_annotations_outside_source_are_found(self, run):
        listing = list_videos(StoragePath.parse(run.source / "video"), labels=str(run.source / "annotation"))
        assert "DHF1K" in listing.description
        assert sum(record.gaze is not None for record in listing.records) == 8


class TestChangedFixationTable:
    @pytest.fixture(scope="class")
    @classmethod
    def versions(cls, tmp_path_factory):
        """A dataset before and after video 0 gets two invalid fixations, and video 1 gets five."""
        source = render_gaze_videos(tmp_path_factory.mktemp("source"), {f"{index}.mp4": 4 for index in range(5)})
        out = tmp_path_factory.mktemp("out")
        original = preprocess(source, out, gaze_sigma=3)
        with (source / "fixations.csv").open("a") as table:
            table.write("\n0.mp4,2,0,1,900,5\n0.mp4,2,7,1,5,5" + "\n1.mp4,2,0,1,900,500" * 5)
        return SimpleNamespace(original=original, updated=preprocess(source, out))

    def test_validation_split_is_created(self, versions):
        assert len(versions.original.get_gaze_indices("train")) == 4
        assert len(versions.original.get_gaze_indices("val")) == 1

    def test_few_invalid_fixations_give_warning(self, versions):
        assert versions.updated[0].entry.warning == (
            "1 of 6 fixations lie outside its 80×48 pixels and 1 of 6 fixations start after its 0.4 seconds"
        )

    def test_mostly_invalid_fixations_fail_video(self, versions):
        assert "5 of 9 fixations lie outside" in get_failures(versions.updated)["1.mp4"]

    def test_only_gaze_of_changed_video_is_rebuilt(self, versions):
        assert versions.updated[0].entry.rgb == versions.original[0].entry.rgb
        assert versions.updated[0].entry.gaze != versions.original[0].entry.gaze

    def test_unchanged_video_is_not_rebuilt(self, versions):
        assert versions.updated[3].entry.locations == versions.original[4].entry.locations


def test_gaze_with_subsampled_frames_is_rejected(gaze_video_directory, tmp_path):
    with pytest.raises(UserError, match="Gaze annotations require every frame"):
        preprocess(gaze_video_directory, tmp_path, sampling="sparse")
