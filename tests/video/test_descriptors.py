"""Which videos the descriptors match, and which they tell apart."""

from functools import partial

import cv2
import numpy as np
import pytest

from kinoray.data.descriptors import VideoDescriptors
from kinoray.data.matching import find_duplicate_links, find_scene_links
from kinoray.data.sampling import select_stored_frames
from kinoray.storage import StoragePath
from kinoray.video.descriptors import FINGERPRINT_VERSION, compute_descriptor, select_samples
from kinoray.video.files import TimeSpan, VideoSource
from kinoray.video.frame_config import FrameConfig
from kinoray.video.frames import decode_and_describe_frames
from kinoray.video.synthetic import DIRECTIONS, render_drifting_shapes
from tests.support.media import (
    encode_video,
    make_indexed_frames,
    make_texture,
    render_moving_spot,
    render_scene,
    write_images,
)

select_sparse_frames = partial(select_stored_frames, "sparse", segment_count=2)


def describe_frames(frames):
    samples = [frames[index] for index in select_samples(range(len(frames)), len(frames))]
    return compute_descriptor([cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in samples])


def describe_file(path, span=None, select_frames=None, **frame_config):
    source = VideoSource(StoragePath.parse(path), path.is_dir(), span)
    *_, descriptor = decode_and_describe_frames(source, FrameConfig(**frame_config), select_frames)
    return descriptor


def count_scenes(descriptors):
    return len(descriptors) - len(find_scene_links(VideoDescriptors.from_videos(descriptors)))


def count_distinct_videos(descriptors):
    return len(descriptors) - len(find_duplicate_links(VideoDescriptors.from_videos(descriptors)))


def add_bars(frames, height=0, width=0):
    return [np.pad(frame, ((height, height), (width, width), (0, 0))) for frame in frames]


def add_logo(frames):
    return [cv2.putText(frame.copy(), "TV", (74, 12), cv2.FONT_HERSHEY_SIMPLEX, 0.4, (255,) * 3, 2) for frame in frames]


def darken(frames):
    return [frame // 32 for frame in frames]


def render_pan(start, stop, speed=1):
    """Return a clip in which the camera pans from column `start` to `stop`, by `speed` pixels per frame."""
    panorama = cv2.resize(make_texture(24, 136), None, fx=3, fy=3, interpolation=cv2.INTER_CUBIC)
    return [panorama[:, offset : offset + 96] for offset in range(start, stop, speed)]


class TestScene:
    def test_takes_from_one_camera_are_one_scene(self):
        assert count_scenes([describe_frames(render_scene(0, take)) for take in range(4)]) == 1

    @pytest.mark.parametrize(
        "transform",
        [
            pytest.param(partial(add_bars, height=16), id="letterbox"),
            pytest.param(partial(add_bars, width=40), id="pillarbox"),
            pytest.param(add_logo, id="logo"),
            pytest.param(darken, id="dark"),
            pytest.param(lambda frames: np.roll(frames, 1, axis=2), id="shift"),
        ],
    )
    def test_transform_neither_splits_nor_merges_scenes(self, transform):
        originals = [describe_frames(render_scene(scene)) for scene in range(4)]
        transformed = [describe_frames(transform(render_scene(scene, take=1))) for scene in range(4)]
        links = find_scene_links(VideoDescriptors.from_videos(originals + transformed))
        assert links.tolist() == [[0, 4], [1, 5], [2, 6], [3, 7]]

    def test_logo_on_blank_frames_is_not_a_scene(self):
        assert count_scenes([describe_frames(add_logo(make_indexed_frames(count, 72, 96))) for count in (5, 9)]) == 2

    @pytest.mark.parametrize("speed", [1, 8])
    def test_consecutive_clips_of_moving_camera_are_one_scene(self, speed):
        assert count_scenes([describe_frames(render_pan(start, start + 120, speed)) for start in (0, 120)]) == 1

    def test_distant_clips_of_moving_camera_are_two_scenes(self):
        assert count_scenes([describe_frames(render_pan(0, 100)), describe_frames(render_pan(200, 300))]) == 2

    @pytest.mark.parametrize("has_closing_card", [False, True])
    def test_shared_title_card_does_not_merge_scenes(self, has_closing_card):
        card = [make_texture(72, 96, seed=99)] * 2
        closing_card = card if has_closing_card else []
        assert count_scenes([describe_frames(card + render_scene(scene) + closing_card) for scene in range(3)]) == 3


class TestFingerprint:
    @pytest.fixture(scope="class")
    @classmethod
    def frames(cls):
        return render_scene(0, count=100)

    @pytest.fixture(scope="class")
    @classmethod
    def video_path(cls, frames, tmp_path_factory):
        """Most of its frames are B-frames, which sparse sampling skips."""
        return encode_video(tmp_path_factory.mktemp("fingerprint") / "a.mp4", frames, bf="3", b_strategy="0")

    @pytest.mark.parametrize("span", [None, TimeSpan(2.5, 9)])
    @pytest.mark.parametrize(
        "options",
        [
            {"short_side": 32, "jpeg_quality": 5},
            {"fps": 0.5},
            {"fps": 25},
            {"select_frames": select_sparse_frames},
            {"select_frames": select_sparse_frames, "fps": 3},
        ],
    )
    def test_storage_options_change_no_bit(self, video_path, span, options):
        expected = describe_file(video_path, span)
        descriptor = describe_file(video_path, span, **options)
        assert np.array_equal(descriptor.fingerprint, expected.fingerprint)
        assert np.array_equal(descriptor.scene, expected.scene)

    def test_reencoded_copies_match(self, frames, video_path, tmp_path):
        write_images(tmp_path / "images", [frame[..., ::-1] for frame in frames])
        paths = [
            video_path,
            tmp_path / "images",
            encode_video(tmp_path / "codec.avi", frames, "mpeg4"),
            encode_video(tmp_path / "resized.mp4", [cv2.resize(frame, (64, 48)) for frame in frames], crf="28"),
            encode_video(tmp_path / "half_rate.mp4", frames[::2], fps=5),
            encode_video(tmp_path / "letterboxed.mp4", add_bars(frames, height=12)),
        ]
        assert count_distinct_videos([describe_file(path) for path in paths]) == 1

    def test_long_video_without_declared_duration_matches(self, tmp_path):
        frames = [frame for frame in render_scene(0, count=50) for _ in range(12)]
        raw_stream = describe_file(encode_video(tmp_path / "a.h264", frames, preset="ultrafast"))
        assert count_distinct_videos([raw_stream, describe_frames(frames)]) == 1

    def test_rotation_metadata_is_applied(self, frames, video_path, tmp_path):
        rotated = [np.ascontiguousarray(np.rot90(frame, -1)) for frame in frames]
        path = encode_video(
            tmp_path / "a.mp4", rotated, configure_stream=lambda stream: stream.set_display_rotation(90)
        )
        assert count_distinct_videos([describe_file(path), describe_file(video_path)]) == 1

    def test_takes_from_one_camera_differ(self):
        assert count_distinct_videos([describe_frames(render_scene(0, take)) for take in range(20)]) == 20

    def test_takes_with_same_fade_in_differ(self):
        gains = np.linspace(0, 1, 20)[:, None, None, None]
        takes = [(gains * render_scene(0, take)).astype(np.uint8) for take in range(4)]
        assert count_distinct_videos([describe_frames(frames) for frames in takes]) == 4

    def test_same_motion_in_another_scene_differs(self):
        _, positions = render_moving_spot(20)
        backgrounds = [make_texture(48, 80, seed) // 4 for seed in range(4)]
        videos = [[cv2.circle(image.copy(), xy, 8, (255,) * 3, -1) for xy in positions] for image in backgrounds]
        assert count_distinct_videos([describe_frames(frames) for frames in videos]) == 4

    def test_reversed_video_differs(self, frames):
        assert count_distinct_videos([describe_frames(frames), describe_frames(frames[::-1])]) == 2

    def test_stills_of_one_scene_differ(self, frames):
        assert count_distinct_videos([describe_frames([frame]) for frame in frames[:20:4]]) == 5

    def test_still_matches_at_any_length(self, frames):
        assert count_distinct_videos([describe_frames(frames[:1]), describe_frames(frames[:1] * 7)]) == 1

    def test_rendered_videos_differ(self):
        rng = np.random.default_rng(0)
        videos = [render_drifting_shapes(direction, 48, 12, rng) for direction in [*DIRECTIONS.values()] * 15]
        videos += [render_moving_spot(30, seed)[0] for seed in range(10)]
        assert count_distinct_videos([describe_frames(frames) for frames in videos]) == len(videos)


@pytest.mark.parametrize("size", [(1, 1), (2, 90), (32, 48)])
def test_blank_videos_match_nothing(size):
    descriptors = [describe_frames(make_indexed_frames(5, *size))] * 2
    assert count_scenes(descriptors) == count_distinct_videos(descriptors) == 2


def test_descriptors_match_those_stored_under_same_version():
    """If this fails, stored datasets and models no longer match: increase `FINGERPRINT_VERSION`."""
    frame, y, x = np.ogrid[:36, :48, :64]
    descriptor = compute_descriptor(((x * y) // 9 + (x + frame) // 8 * (y // 6) * 20).astype(np.uint8))
    expected_fingerprint = np.frombuffer(bytes.fromhex("ead22a32b5b19392321e845ab4ec701b"), np.uint8)
    assert FINGERPRINT_VERSION == 1
    assert np.bitwise_count(descriptor.fingerprint[:16] ^ expected_fingerprint).sum() <= 1
    np.testing.assert_allclose(descriptor.scene[0, ::48], [-9, -7, 20, -4, 27, 19, -27, 37], atol=1)


class TestRealVideos:
    def test_halves_of_each_clip_are_a_scene_of_their_own(self, real_data_directory):
        paths = sorted(real_data_directory.glob("ucf101/videos/*/*.avi"))
        spans = [TimeSpan(0, 0.8), TimeSpan(0.8, 1.6)]
        descriptors = [describe_file(path, span, short_side=32) for path in paths for span in spans]
        links = find_scene_links(VideoDescriptors.from_videos(descriptors))
        assert np.array_equal(links[:, 0] // 2, links[:, 1] // 2)
        assert len(links) >= 0.9 * len(paths)

    def test_staged_falls_in_one_room_are_grouped_but_not_duplicates(self, real_data_directory):
        paths = sorted(real_data_directory.glob("falls/videos/subject1_Fall_*.mp4"))
        descriptors = [describe_file(path, short_side=32) for path in paths]
        assert count_scenes(descriptors) <= 2  # the camera was moved
        assert count_distinct_videos(descriptors) == len(paths)
