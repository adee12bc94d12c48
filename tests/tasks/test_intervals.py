import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from kinoray.tasks.intervals import MAX_REPLICATES, GroupJackknife, compute_mean_interval, compute_proportion_interval

UNBOUNDED = (-math.inf, math.inf)


def compute_accuracy_interval(is_correct, group_ids):
    is_correct = np.asarray(is_correct, float)
    jackknife = GroupJackknife(np.asarray(group_ids))
    replicates = jackknife.compute_means(is_correct)
    return compute_proportion_interval(is_correct.mean(), replicates, jackknife.count_effective_groups())


@pytest.mark.parametrize("correct_count", [0, 3, 70, 100])
def test_independent_videos_give_the_clopper_pearson_interval(correct_count):
    interval = compute_accuracy_interval(np.arange(100) < correct_count, np.arange(100))
    assert interval == pytest.approx(stats.binomtest(correct_count, 100).proportion_ci(), abs=0.002)


def test_copies_within_groups_do_not_narrow_the_interval():
    is_correct = np.arange(20) < 15
    repeated = compute_accuracy_interval(is_correct.repeat(50), np.arange(20).repeat(50))
    assert repeated == pytest.approx(compute_accuracy_interval(is_correct, np.arange(20)))


@pytest.mark.parametrize("group_count", [1, 2, 3])
def test_few_groups_with_equal_scores_give_a_wide_interval(group_count):
    low, high = compute_accuracy_interval(np.arange(600) % 5 > 0, np.arange(group_count).repeat(600 // group_count))
    assert high - low > 0.6


def test_dominant_group_counts_as_one():
    low, _ = compute_accuracy_interval(np.ones(1010), np.maximum(np.arange(1010), 999))
    assert low < 0.05


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 8)), min_size=1))
def test_interval_contains_the_accuracy_and_is_never_a_point(videos):
    is_correct, group_ids = zip(*videos, strict=True)
    low, high = compute_accuracy_interval(is_correct, group_ids)
    assert 0 <= low <= np.mean(is_correct) <= high <= 1
    assert high - low > 0.1


def test_many_groups_are_omitted_in_seeded_blocks():
    is_correct = np.arange(5000) < 4000
    interval = compute_accuracy_interval(is_correct, np.arange(5000))
    assert GroupJackknife(np.arange(5000)).replicate_count == MAX_REPLICATES
    assert interval == compute_accuracy_interval(is_correct, np.arange(5000))
    assert interval == pytest.approx(stats.binomtest(4000, 5000).proportion_ci(), abs=0.002)


@pytest.mark.parametrize("group_count", [3, 10, 100])
@pytest.mark.parametrize("accuracy", [0.6, 0.95])
def test_interval_covers_the_accuracy_of_correlated_groups(group_count, accuracy):
    rng = np.random.default_rng(0)
    covered_count = 0
    for _ in range(200):
        group_ids = np.arange(group_count).repeat(rng.geometric(0.1, group_count))
        group_accuracies = rng.beta(accuracy, 1 - accuracy, group_count)
        low, high = compute_accuracy_interval(rng.random(len(group_ids)) < group_accuracies[group_ids], group_ids)
        covered_count += low <= accuracy <= high
    assert covered_count / 200 >= 0.93


def test_mean_interval_is_the_t_interval_of_equal_groups():
    group_means = np.array([1.0, 2.5, 2.0, 4.0])
    interval = compute_mean_interval(group_means.repeat(30), np.arange(4).repeat(30), UNBOUNDED)
    assert interval == pytest.approx(stats.ttest_1samp(group_means, 0).confidence_interval())


def test_mean_interval_ignores_nan_and_stays_within_bounds():
    assert compute_mean_interval(np.array([0.2, np.nan, 0.9]), np.arange(3), (-1, 1)) == (-1, 1)


@pytest.mark.parametrize(("values", "group_ids"), [([1, 2], [0, 0]), ([0.1, 0.1], [0, 1]), ([np.nan], [0])])
def test_mean_interval_is_none_without_a_variance(values, group_ids):
    assert compute_mean_interval(np.array(values), np.array(group_ids), UNBOUNDED) is None
