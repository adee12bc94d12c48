"""The generators that produce a video's JPEG frames."""

import numpy as np
import pytest

from kinoray.storage import StoragePath
from kinoray.video.files import TimeSpan, VideoSource
from kinoray.video.frame_config import FrameConfig
from kinoray.video.frames import StreamInfo, decode_frames, estimate_stored_bytes, stream_frames
from tests.support.media import decode_video, encode_video, make_indexed_frames, make_texture

FRAME_COUNT = 50


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    """A 96×64 video at 10 fps, in which most frames are B-frames."""
    frames = [np.roll(make_texture(64, 96), offset, 1) for offset in range(FRAME_COUNT)]
    return encode_video(tmp_path_factory.mktemp("frames") / "a.mp4", frames, bf="3", b_strategy="0")


@pytest.fixture
def source(video_path):
    return VideoSource(StoragePath.parse(video_path))


def select_every_fifth_frame(frame_count):
    return range(1, frame_count, 5)


# The sides are odd so that reading past the end of a plane would also cause a difference.
@pytest.mark.parametrize(
    ("fps", "span", "short_side"), [(None, None, 41), (7, None, 45), (None, TimeSpan(2.5, 3.6), 41)]
)
def test_selected_frames_equal_those_of_a_full_decode(video_path, fps, span, short_side):
    all_frames, expected_metadata = decode_video(video_path, span, fps=fps, short_side=short_side)
    frames, metadata = decode_video(video_path, span, select_every_fifth_frame, fps=fps, short_side=short_side)
    assert np.array_equal(frames, all_frames[1::5])
    assert metadata == expected_metadata


def test_skipped_frames_emit_heartbeats(tmp_path):
    path = encode_video(tmp_path / "a.ts", make_indexed_frames(40))  # MPEG-TS is read without seeking
    items = list(decode_frames(VideoSource(StoragePath.parse(path), span=TimeSpan(3.8)), FrameConfig()))
    assert items[:38] == [None] * 38
    assert [image.frame for image in items[38:-1]] == [0, 1]


def test_streamed_frames_equal_stored_frames(source):
    config = FrameConfig(short_side=32, fps=4)
    _, *timed_frames, _ = filter(None, stream_frames(source, config))
    *images, _ = filter(None, decode_frames(source, config))
    assert [timed_frame.frame for timed_frame in timed_frames] == [image.data for image in images]


def test_streamed_frames_have_their_source_index_and_timestamp(source):
    _, *timed_frames, _ = filter(None, stream_frames(source, FrameConfig(fps=1)))
    assert [timed_frame.index for timed_frame in timed_frames] == [0, 10, 20, 30, 40]
    assert [timed_frame.seconds for timed_frame in timed_frames] == pytest.approx([0, 1, 2, 3, 4])


def test_stream_starts_and_ends_with_stream_info(source):
    first, *_, last = filter(None, stream_frames(source, FrameConfig(short_side=32, fps=4)))
    expected = StreamInfo(size=(48, 32), display_size=(96, 64), fps=4, source_frame_count=FRAME_COUNT, warning=None)
    assert first == last == expected


@pytest.mark.parametrize("select_frames", [None, select_every_fifth_frame])
def test_size_estimate_is_close_to_the_stored_size(source, select_frames):
    *images, _ = filter(None, decode_frames(source, FrameConfig(), select_frames))
    (estimated_bytes,) = estimate_stored_bytes(source, FrameConfig(), select_frames)
    assert estimated_bytes == pytest.approx(sum(len(image.data) for image in images), rel=0.1)
