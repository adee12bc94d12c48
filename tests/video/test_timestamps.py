"""Trimming and resampling by timestamp."""

from hypothesis import given
from hypothesis import strategies as st

from kinoray.video.files import TimeSpan
from kinoray.video.timestamps import select_frames_by_time

FRAME_COUNTS = st.integers(1, 200)
NATIVE_RATES = st.sampled_from([10, 24, 29.97, 60])
TARGET_RATES = st.sampled_from([0.5, 7, 24, 29.97, 90])


def resample_indices(frame_count, native_fps, target_fps):
    frames = ((index / native_fps, index) for index in range(frame_count))
    selected = select_frames_by_time(frames, native_fps=native_fps, span=TimeSpan(), target_fps=target_fps)
    return [timed_frame.frame for timed_frame in selected if timed_frame is not None]


@given(FRAME_COUNTS, NATIVE_RATES, TARGET_RATES)
def test_resampling_preserves_the_order_from_the_first_frame(frame_count, native_fps, target_fps):
    indices = resample_indices(frame_count, native_fps, target_fps)
    assert indices[0] == 0
    assert indices == sorted(indices)


@given(FRAME_COUNTS, NATIVE_RATES, TARGET_RATES)
def test_resampling_preserves_the_duration(frame_count, native_fps, target_fps):
    indices = resample_indices(frame_count, native_fps, target_fps)
    assert abs(len(indices) - frame_count / native_fps * target_fps) <= 1


@given(FRAME_COUNTS, NATIVE_RATES)
def test_resampling_to_the_native_rate_keeps_every_frame_once(frame_count, fps):
    assert resample_indices(frame_count, fps, fps) == list(range(frame_count))


def test_missing_and_repeated_timestamps_advance_by_one_frame():
    frames = [(None, "a"), (None, "b"), (1.0, "c"), (1.0, "d")]
    selected = select_frames_by_time(frames, native_fps=4, span=TimeSpan(), target_fps=None)
    assert [timed_frame.seconds for timed_frame in selected] == [0, 0.25, 1, 1.25]
