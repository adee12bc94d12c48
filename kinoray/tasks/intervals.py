"""95% confidence intervals that resample groups, because the videos of one recording are not independent samples.

The variance of a score comes from a jackknife, which recomputes the score without each group in turn. Unlike a
percentile bootstrap, these intervals keep their coverage with few groups, and when every prediction is correct.
"""

import math

import numpy as np
from numpy.typing import NDArray

TAIL_PROBABILITY = 0.025  # on each side of an interval
MAX_REPLICATES = 200  # more groups than this are omitted in random blocks, which bounds the cost

Interval = tuple[float, float]  # low, high


class GroupJackknife:
    """The resamples of a set of samples, such as videos or frames, of which each omits one block of whole groups.

    Attributes:
        group_count: The number of distinct values in `group_ids`, which has one for each sample.
        replicate_count: The number of resamples, and of blocks.
    """

    def __init__(self, group_ids: NDArray[np.integer]) -> None:
        unique_ids, self._group_indices = np.unique(group_ids, return_inverse=True)
        self.group_count = len(unique_ids)
        self.replicate_count = min(self.group_count, MAX_REPLICATES)
        group_blocks = np.random.default_rng(0).permutation(self.group_count) % self.replicate_count
        self._blocks = group_blocks[self._group_indices]

    def count_samples(self, samples: NDArray[np.integer], bins: NDArray[np.integer], bin_count: int) -> NDArray:
        """Return each resample's histogram (replicates, bin_count), in which `samples[i]` counts in `bins[i]`."""
        cells = self._blocks[samples] * bin_count + bins
        block_counts = np.bincount(cells, minlength=self.replicate_count * bin_count).reshape(-1, bin_count)
        return block_counts.sum(axis=0) - block_counts

    def compute_means(self, values: NDArray) -> NDArray[np.float64]:
        """Return the mean of `values`, one for each sample, in each resample. It is NaN for an empty resample."""
        block_sums = np.bincount(self._blocks, values)
        return divide_or_nan(block_sums.sum() - block_sums, len(values) - np.bincount(self._blocks))

    def count_effective_groups(self, weights: NDArray | None = None) -> float:
        """Return Kish's effective number of groups, in a score that gives the samples these `weights`.

        It equals `group_count` if all groups weigh the same, and approaches 1 if one group dominates.
        """
        group_weights = np.bincount(self._group_indices, weights).astype(np.float64)
        return float(group_weights.sum() ** 2 / np.square(group_weights).sum())


def compute_proportion_interval(value: float, replicates: NDArray, effective_group_count: float) -> Interval:
    """Return the interval of a score from 0 to 1, such as an accuracy.

    The lower bound allows for one more group that scores 0, and the upper bound for one that scores 1. For an accuracy
    on independent videos, this approximates the Clopper-Pearson interval.

    Args:
        value: The score on all samples.
        replicates: The score on each resample of a `GroupJackknife`, or NaN where it is undefined.
        effective_group_count: From `GroupJackknife.count_effective_groups`.
    """
    variance = min(_compute_variance(replicates), value * (1 - value))
    low = _compute_lower_bound(value, variance, effective_group_count)
    high = 1 - _compute_lower_bound(1 - value, variance, effective_group_count)
    return min(low, value), max(high, value)


def compute_mean_interval(values: NDArray, group_ids: NDArray[np.integer], bounds: Interval) -> Interval | None:
    """Return Student's t interval for the mean of `values`, clipped to the `bounds` of the metric.

    `values` and `group_ids` have one entry per sample, and NaN values are ignored. The result is None if no variance
    can be estimated: with a single group, or with groups that all have the same mean.
    """
    from scipy.special import stdtrit

    is_defined = ~np.isnan(values)
    if not is_defined.any():
        return None
    values = values[is_defined].astype(np.float64)
    jackknife = GroupJackknife(group_ids[is_defined])
    standard_error = math.sqrt(_compute_variance(jackknife.compute_means(values)))
    if standard_error < 1e-9:
        return None
    degrees_of_freedom = max(1, min(jackknife.count_effective_groups(), jackknife.replicate_count) - 1)
    margin = stdtrit(degrees_of_freedom, 1 - TAIL_PROBABILITY) * standard_error
    mean = values.mean()
    return float(max(bounds[0], mean - margin)), float(min(bounds[1], mean + margin))


def divide_or_nan(numerators: NDArray, denominators: NDArray) -> NDArray[np.float64]:
    """Return `numerators / denominators`, with NaN where a denominator is 0."""
    return numerators / np.where(denominators == 0, np.nan, denominators)


def _compute_variance(replicates: NDArray) -> float:
    """Return the jackknife estimate of a score's variance, from those of its `replicates` that are not NaN."""
    replicates = replicates[~np.isnan(replicates)]
    return float((len(replicates) - 1) * replicates.var()) if len(replicates) else 0


def _compute_lower_bound(value: float, variance: float, group_count: float) -> float:
    """Return the lower quantile of a score with the mean `value` and `variance`, after adding a group that scores 0.

    As in the Bayesian bootstrap, that group's weight follows Beta(1, `group_count`). The distribution of the result
    is approximated by the beta distribution with the same two moments.
    """
    from scipy.special import betaincinv

    if value <= 0:
        return 0.0
    mean = value * group_count / (group_count + 1)
    second_moment = (value**2 + variance) * group_count / (group_count + 2)
    concentration = (mean - second_moment) / (second_moment - mean**2)
    return float(betaincinv(mean * concentration, (1 - mean) * concentration, TAIL_PROBABILITY))
