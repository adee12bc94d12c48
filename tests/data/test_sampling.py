import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kinoray.data.sampling import (
    SUPPORTED_PROTOCOLS,
    align_strided_clips,
    sample_strided,
    sample_test_frames,
    sample_training_frames,
    sample_training_frames_from_stored,
    select_stored_frames,
)

FRAME_COUNTS = st.integers(1, 2000)
SEGMENT_COUNTS = st.integers(1, 80)
PROTOCOLS = st.sampled_from(["sparse", "dense", "twice"])
SEEDS = st.integers(0, 99)
DENSE_STARTS = (0, 26, 52, 78, 104, 131, 157, 183, 209, 236)


def sample_evenly_spaced_clips(frame_count, clip_count, stride):
    return sample_strided((np.arange(clip_count) + 0.5) / clip_count, frame_count, 5, stride)


@pytest.mark.parametrize(
    ("protocol", "frame_count", "segment_count", "expected"),
    [
        ("twice", 120, 3, [[20, 60, 100], [0, 40, 80]]),
        ("sparse", 300, 8, [[18, 56, 93, 131, 168, 206, 243, 281]]),
        ("dense", 300, 8, [list(range(start, start + 64, 8)) for start in DENSE_STARTS]),
        ("sparse", 5, 8, [[0, 0, 1, 2, 2, 3, 4, 4]]),
        ("dense", 30, 8, [[0, 8, 16, 24, 2, 10, 18, 26]] * 10),
    ],
)
def test_test_frames_match_published_indices(protocol, frame_count, segment_count, expected):
    assert sample_test_frames(protocol, frame_count, segment_count).tolist() == expected


def test_segment_starts_account_for_stack_length():
    assert sample_test_frames("sparse", 44, 4, stack_length=5).tolist() == [[5, 15, 25, 35]]


def test_sparse_training_samples_every_frame():
    rng = np.random.default_rng(0)
    indices = np.array([sample_training_frames("sparse", 15, 8, rng) for _ in range(200)])
    assert set(indices.ravel()) == set(range(15))


def test_dense_training_samples_every_start():
    rng = np.random.default_rng(0)
    assert {sample_training_frames("dense", 70, 8, rng)[0] for _ in range(200)} == set(range(7))


@given(FRAME_COUNTS, SEGMENT_COUNTS, SEEDS)
def test_training_frames_lie_within_their_segments(frame_count, segment_count, seed):
    indices = sample_training_frames("sparse", frame_count, segment_count, np.random.default_rng(seed))
    boundaries = np.arange(segment_count + 1) * frame_count / segment_count
    assert np.all(indices >= np.floor(boundaries[:-1] - 1e-9))
    assert np.all(indices < boundaries[1:])


@given(PROTOCOLS, FRAME_COUNTS, SEGMENT_COUNTS, SEEDS)
def test_stored_frames_cover_every_supported_protocol(stored_sampling, frame_count, segment_count, seed):
    stored = set(select_stored_frames(stored_sampling, frame_count, segment_count))
    assert stored <= set(range(frame_count))
    for protocol in SUPPORTED_PROTOCOLS[stored_sampling]:
        rng = np.random.default_rng(seed)
        assert set(sample_test_frames(protocol, frame_count, segment_count).ravel()) <= stored
        assert set(sample_training_frames_from_stored(protocol, frame_count, segment_count, rng)) <= stored


@pytest.mark.parametrize(
    ("protocol", "frame_count", "segment_count", "expected"),
    [
        ("sparse", 80, 2, [5, 15, 20, 25, 35, 45, 55, 60, 65, 75]),
        ("twice", 40, 1, [0, 5, 15, 20, 25, 35]),
        ("dense", 154, 1, [0, 10, 11, 20, 30, 33, 40, 50, 56, 60, 70, 78, 80, 90]),
    ],
)
def test_stored_frame_selection_is_stable(protocol, frame_count, segment_count, expected):
    """Existing datasets map frame indices to rows with this function."""
    assert select_stored_frames(protocol, frame_count, segment_count) == expected


@given(st.integers(1, 400), st.integers(1, 12), st.integers(1, 20))
def test_alignment_keeps_clips_distinct(frame_count, clip_count, stride):
    clips = sample_evenly_spaced_clips(frame_count, clip_count, stride)
    assert len(np.unique(align_strided_clips(clips, stride), axis=0)) == len(np.unique(clips, axis=0))


@given(st.integers(1, 400), st.integers(1, 12), st.integers(1, 20))
def test_alignment_shifts_later_clips_by_less_than_one_stride(frame_count, clip_count, stride):
    clips = sample_evenly_spaced_clips(frame_count, clip_count, stride)
    aligned = align_strided_clips(clips, stride)
    np.testing.assert_array_equal(aligned[0], clips[0])
    np.testing.assert_array_equal(np.diff(aligned), np.diff(clips))
    shifts = clips - aligned
    assert 0 <= shifts.min() <= shifts.max() < stride


def test_alignment_reduces_unique_frames_of_ten_clips():
    clips = sample_evenly_spaced_clips(170, 10, 15)
    assert len(np.unique(clips)) == 50
    assert len(np.unique(align_strided_clips(clips, 15))) == 30
