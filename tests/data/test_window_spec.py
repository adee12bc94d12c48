import pytest
from hypothesis import given
from hypothesis import strategies as st

from kinoray.data.window_spec import get_window_indices, iterate_windows


@pytest.mark.parametrize("frame_index", [31, 99])
def test_window_holds_the_preceding_frames(frame_index):
    assert get_window_indices(frame_index, 100, 32) == list(range(frame_index - 31, frame_index + 1))


@pytest.mark.parametrize(("frame_index", "frame_count"), [(0, 100), (30, 63)])
def test_window_of_an_early_frame_holds_the_following_frames_reversed(frame_index, frame_count):
    assert get_window_indices(frame_index, frame_count, 32) == list(range(frame_index + 31, frame_index - 1, -1))


def test_windows_of_a_short_video_repeat_a_frame():
    assert [get_window_indices(index, 3, 4) for index in range(3)] == [[2, 2, 1, 0], [0, 0, 0, 1], [0, 0, 1, 2]]


@given(st.integers(1, 70), st.sampled_from([4, 8, 32]))
def test_streamed_windows_match_those_of_a_known_frame_count(frame_count, window_length):
    expected = [get_window_indices(index, frame_count, window_length) for index in range(frame_count)]
    assert list(iterate_windows(range(frame_count), window_length)) == expected


@given(st.integers(1, 70), st.sampled_from([4, 8, 32]))
def test_every_window_is_complete_and_ends_with_its_frame(frame_count, window_length):
    windows = iterate_windows(range(frame_count), window_length)
    assert [(len(window), window[-1]) for window in windows] == [(window_length, index) for index in range(frame_count)]
