"""Distributes groups of videos over partitions, such as train and val, so that each gets its fraction of each class.

scikit-learn's `StratifiedGroupKFold` supports neither unequal fractions, nor several labels per video, nor videos that
already have a partition.
"""

import math
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# The number of videos of each class. The key None has the number of all videos.
ClassCounts = Mapping[str | None, int]

_MAX_ATTEMPTS = 32
_MAX_GROUPS_IN_ALL_ATTEMPTS = 10_000
_MAX_REFINEMENT_PASSES = 4
_ACCEPTABLE_COST_PER_VIDEO = 0.008  # about the cost of a val split with 22.5% of each class instead of 20%
_MIN_MOVE_GAIN_PER_VIDEO = 0.4  # Moves with less gain would only use the smallest groups to round off the counts.
_EMPTY_PARTITION_COST = 1e9


@dataclass(frozen=True)
class Partition:
    """A set of videos that have the same split in every fold.

    Attributes:
        fraction: The target fraction of the videos, greater than 0.
        is_trained_on: Whether any fold trains on it.
        fixed_counts: The videos that it already has.
    """

    fraction: float
    is_trained_on: bool
    fixed_counts: ClassCounts


def distribute_groups(groups: Sequence[ClassCounts], partitions: Sequence[Partition], seed: int) -> list[int]:
    """Return an index into `partitions` for each of `groups`. The result depends on `seed` and on their order.

    It minimizes the chi-squared distance from the target counts, plus a penalty for each class that a partition lacks.
    No class ends up only in partitions that are not trained on, unless their `fixed_counts` have all of it.
    """
    rng = random.Random(seed)
    best = None
    for _ in range(max(1, min(_MAX_ATTEMPTS, _MAX_GROUPS_IN_ALL_ATTEMPTS // max(1, len(groups))))):
        attempt = _Distribution(groups, partitions)
        attempt.assign_groups(rng.sample(range(len(groups)), len(groups)))
        if best is None or attempt.compute_cost() < best.compute_cost():
            best = attempt
        if best.compute_cost() <= _ACCEPTABLE_COST_PER_VIDEO * best.totals[None]:
            break
    assert best is not None
    return best.partition_indices


class _Distribution:
    """One attempt: a greedy assignment, refined by moving single groups."""

    def __init__(self, groups: Sequence[ClassCounts], partitions: Sequence[Partition]) -> None:
        self.partition_indices = [0] * len(groups)
        self.totals: Counter[str | None] = Counter()
        for counts in (*groups, *(partition.fixed_counts for partition in partitions)):
            self.totals.update(counts)
        self._groups = groups
        self._partitions = partitions
        self._counts = [Counter(partition.fixed_counts) for partition in partitions]
        self._untrained_counts = [
            counts for counts, partition in zip(self._counts, partitions, strict=True) if not partition.is_trained_on
        ]

    def assign_groups(self, order: Sequence[int]) -> None:
        """Fill `partition_indices`, visiting the groups in `order`."""
        for group_index in order:
            self._assign_group(group_index, self._select_initial_partition(self._groups[group_index]))
        for _ in range(_MAX_REFINEMENT_PASSES):
            previous_indices = list(self.partition_indices)
            for group_index in order:
                self._counts[previous_indices[group_index]].subtract(self._groups[group_index])
                best_index = self._select_best_partition(self._groups[group_index], previous_indices[group_index])
                self._assign_group(group_index, best_index)
            if self.partition_indices == previous_indices:
                break

    def compute_cost(self) -> float:
        """Return the value that `distribute_groups` minimizes."""
        cost = 0.0
        for partition, counts in zip(self._partitions, self._counts, strict=True):
            for label, total in self.totals.items():
                target = partition.fraction * total
                cost += (counts[label] - target) ** 2 / target + (0 if counts[label] else self._get_penalty(label))
        return cost

    def _assign_group(self, group_index: int, partition_index: int) -> None:
        self.partition_indices[group_index] = partition_index
        self._counts[partition_index].update(self._groups[group_index])

    def _select_initial_partition(self, group: ClassCounts) -> int:
        """Return the least full of the partitions that `group` brings closer to their targets.

        Minimizing the cost instead would fill val with the smallest groups, which are atypical: they include the
        clips whose scene was not recognized.
        """
        indices = range(len(self._partitions))
        costs = [self._compute_added_cost(group, index, has_penalty=False) for index in indices]

        def compute_fullness(index: int) -> float:
            counts = self._counts[index]
            weighted_counts = (count * counts[label] / self.totals[label] for label, count in group.items())
            return sum(weighted_counts) / self._partitions[index].fraction

        improved_indices = [index for index in indices if costs[index] < 0]
        return min(improved_indices, key=compute_fullness, default=costs.index(min(costs)))

    def _select_best_partition(self, group: ClassCounts, current_index: int) -> int:
        costs = [self._compute_added_cost(group, index, has_penalty=True) for index in range(len(self._partitions))]
        costs[current_index] -= _MIN_MOVE_GAIN_PER_VIDEO * group[None]
        return costs.index(min(costs))

    def _compute_added_cost(self, group: ClassCounts, partition_index: int, has_penalty: bool) -> float:
        """Return the change in cost from adding `group` to a partition, or infinity if that is not allowed."""
        partition = self._partitions[partition_index]
        counts = self._counts[partition_index]
        cost = 0.0
        for label, added_count in group.items():
            total = self.totals[label]
            if not partition.is_trained_on:
                untrained_count = sum(other_counts[label] for other_counts in self._untrained_counts)
                if untrained_count + added_count == total:
                    return math.inf
            target = partition.fraction * total
            cost += added_count * (2 * (counts[label] - target) + added_count) / target
            if has_penalty and not counts[label]:
                cost -= self._get_penalty(label)
        return cost

    def _get_penalty(self, label: str | None) -> float:
        """A class's size outweighs the cost of holding out half of it, but not that of a far larger mixed group."""
        return _EMPTY_PARTITION_COST if label is None else self.totals[label]
