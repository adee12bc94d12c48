from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kinoray.data.sampling import BatchSampler

VIDEO_COUNTS = st.integers(1, 40)
BATCH_SIZES = st.integers(1, 12)
SEEDS = st.integers(0, 99)


def get_second_epoch(sampler):
    steps = range(sampler.steps_per_epoch, 2 * sampler.steps_per_epoch)
    return [sample for step in steps for sample in sampler.get_batch(step)]


@given(VIDEO_COUNTS, BATCH_SIZES, SEEDS)
def test_epoch_starts_with_every_video_once(video_count, batch_size, seed):
    samples = get_second_epoch(BatchSampler(np.arange(video_count) + 100, batch_size, seed))
    assert sorted(sample.video_index for sample in samples[:video_count]) == list(range(100, 100 + video_count))


@given(VIDEO_COUNTS, BATCH_SIZES, SEEDS)
def test_batches_are_full_and_samples_have_distinct_seeds(video_count, batch_size, seed):
    sampler = BatchSampler(np.arange(video_count), batch_size, seed)
    samples = get_second_epoch(sampler)
    assert len({sample.seed for sample in samples}) == len(samples) == sampler.steps_per_epoch * batch_size


@given(VIDEO_COUNTS, BATCH_SIZES, SEEDS)
def test_batch_does_not_depend_on_earlier_calls(video_count, batch_size, seed):
    samples = get_second_epoch(BatchSampler(np.arange(video_count), batch_size, seed))
    resumed_sampler = BatchSampler(np.arange(video_count), batch_size, seed)
    assert resumed_sampler.get_batch(2 * resumed_sampler.steps_per_epoch - 1) == samples[-batch_size:]


def test_order_differs_between_epochs_and_seeds():
    batches = [BatchSampler(np.arange(30), 30, seed).get_batch(step) for seed in (0, 1) for step in (0, 1)]
    assert len({tuple(sample.video_index for sample in batch) for batch in batches}) == 4


def test_videos_are_sampled_in_proportion_to_weights():
    sampler = BatchSampler(np.arange(100), 100, seed=0, weights=np.array([99.0] + [1.0] * 99))
    counts = Counter(sample.video_index for step in range(10) for sample in sampler.get_batch(step))
    assert 450 < counts[0] < 550
