"""Gives each video its group and its splits: those of the source, else those that it had before, else new ones."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from kinoray.data.descriptors import VideoDescriptors
from kinoray.data.sampling import Indices
from kinoray.data.schema import HELD_OUT_SPLITS, ShardLocation, SplitOptions
from kinoray.errors import UserError, format_truncated_list, pluralize, require
from kinoray.pipelines.groups import Mask, VideoGraph, normalize_group_value
from kinoray.pipelines.split_history import HistoryEntry, Splits, has_usable_split, match_history
from kinoray.pipelines.stratification import Partition, distribute_groups
from kinoray.video.files import parse_video_id

# A class counts as having a single scene if its videos in other scenes are fewer than both of these. Otherwise a few
# blank clips from a fixed camera would become the whole validation split.
MIN_OTHER_SCENE_FRACTION = 0.1
MIN_OTHER_SCENE_VIDEOS = 10

# Limits on the search for the new videos that join two sides, for each group. Each trial matches its scenes again.
_MAX_BRIDGE_TRIALS = 500
_MAX_BRIDGE_COMPARISONS = 500_000_000

_NO_CLASS = ""
_NO_SIDE = -1
_SEVERAL_SIDES = -2


@dataclass(frozen=True, slots=True)
class SplitCandidate:
    """A stored video that needs a split.

    Attributes:
        id: The video id.
        labels: Its class names.
        source_splits: The splits that the source gives it. Empty or ("train",) leave the choice to kinoray.
        group_values: Its `group` cells.
        rgb: Its frames.
        size_bytes: The size of its source file, which orders videos independently of paths and frame options.
    """

    id: str
    labels: tuple[str, ...]
    source_splits: Splits
    group_values: tuple[str, ...]
    rgb: ShardLocation
    size_bytes: int


@dataclass(frozen=True)
class SplitPlan:
    """Which splits to create.

    Attributes:
        options: The fractions and the seed.
        fold_count: The number of folds of the new version.
        source_splits: Those of "val" and "test" that the source defines.
        known_scene_classes: `SplitInfo.known_scene_classes` of the previous version.
    """

    options: SplitOptions
    fold_count: int = 1
    source_splits: Collection[str] = ()
    known_scene_classes: Collection[str] = ()

    @property
    def is_automatic(self) -> bool:
        """Whether kinoray chooses any split."""
        return "val" not in self.source_splits or self.options.test_fraction > 0

    def get_fractions(self) -> dict[Splits, float]:
        """Return the splits that a new video can get, each with its target fraction of the videos."""
        test_fraction = self.options.test_fraction
        folds = range(self.fold_count)
        fractions: dict[Splits, float]
        if self.fold_count > 1:
            fold_splits = (tuple("val" if fold == val_fold else "train" for fold in folds) for val_fold in folds)
            fractions = dict.fromkeys(fold_splits, (1 - test_fraction) / self.fold_count)
        else:
            val_fraction = 0 if "val" in self.source_splits else self.options.val_fraction
            fractions = {("train",): 1 - val_fraction - test_fraction, ("val",): val_fraction}
        fractions[("test",) * self.fold_count] = test_fraction
        return {splits: fraction for splits, fraction in fractions.items() if fraction > 0}


@dataclass(frozen=True)
class SplitResult:
    """The first four attributes have one item per video, for the fields of `IndexEntry`."""

    splits: list[Splits]
    groups: list[int]
    split_groups: list[int]
    duplicate_sets: list[int | None]
    known_scene_classes: list[str]
    history: list[HistoryEntry]


def assign_splits(
    videos: Sequence[SplitCandidate],
    history: Sequence[HistoryEntry],
    plan: SplitPlan,
    read_descriptors: Callable[[list[ShardLocation]], VideoDescriptors],
    stored_shards: Collection[str],
) -> SplitResult:
    """Group `videos`, and create the splits of `plan` for those that have none from the source or from `history`.

    Args:
        videos: The videos of the new version.
        history: The videos of earlier versions. It is empty for a fresh split.
        plan: Which splits to create.
        read_descriptors: Returns the descriptors of the videos at the given locations.
        stored_shards: The shards that exist. A removed video in another shard has no descriptors.

    Raises:
        UserError: If a new `group` value contradicts `history`, or there are fewer groups than folds.
    """
    keys = [(video.id, video.rgb.checksum) if _is_usable(video) else None for video in videos]
    matches, removed_entries = match_history(keys, history)
    removed_entries.sort(key=lambda entry: entry.rgb.shard not in stored_shards)
    # Removed videos stay in the graph, because a model may have been trained on them, and they may return.
    nodes: list[SplitCandidate | HistoryEntry] = [*videos, *removed_entries]
    graph = VideoGraph(
        video_ids=[node.id for node in nodes],
        group_values=[node.group_values or () for node in nodes],
        checksums=[node.rgb.checksum for node in nodes],
        descriptors=read_descriptors([node.rgb for node in nodes if node.rgb.shard in stored_shards]),
    )
    return _Splitter(videos, matches, removed_entries, graph, plan).create_result()


def find_label_conflicts(labels: Iterable[Collection[object]], duplicate_ids: Iterable[int | None]) -> list[list[int]]:
    """Return the indices of each set of copies, by `duplicate_ids`, whose `labels` differ. No label is no conflict."""
    copies_by_id = defaultdict(list)
    for index, (video_labels, duplicate_id) in enumerate(zip(labels, duplicate_ids, strict=True)):
        if video_labels and duplicate_id is not None:
            copies_by_id[duplicate_id].append((index, video_labels))
    return [
        [index for index, _ in copies]
        for copies in copies_by_id.values()
        if len(copies) > 1 and len({frozenset(video_labels) for _, video_labels in copies}) > 1
    ]


class _Splitter:
    """The state of `assign_splits`. A node of the graph is a video, or after the videos, a removed video."""

    def __init__(
        self,
        videos: Sequence[SplitCandidate],
        matches: Sequence[HistoryEntry | None],
        removed_entries: Sequence[HistoryEntry],
        graph: VideoGraph,
        plan: SplitPlan,
    ) -> None:
        self._videos = videos
        self._removed_entries = removed_entries
        self._graph = graph
        self._plan = plan
        self._node_count = len(videos) + len(removed_entries)
        self._is_video = np.arange(self._node_count) < len(videos)
        self._classes = [video.labels or (_NO_CLASS,) for video in videos] + [
            entry.classes for entry in removed_entries
        ]
        self._train_splits = ("train",) * plan.fold_count
        self._unused_splits = ("unused",) * plan.fold_count

        # The history of each node, if it still applies.
        self._previous = [*matches, *removed_entries]
        self._match_edited_videos()
        self._is_automatic = ~self._is_video
        self._splits: list[Splits] = []  # empty for a video that has none yet
        for node, entry in enumerate(self._previous):
            source_splits = videos[node].source_splits if node < len(videos) else ()
            if plan.is_automatic and source_splits in ((), ("train",)):
                self._is_automatic[node] = True
                self._previous[node] = entry = entry if entry and self._is_valid(entry, node) else None
                self._splits.append(entry.splits if entry else ())
            elif len(source_splits) == plan.fold_count:
                self._splits.append(source_splits)
            else:
                self._splits.append((source_splits[:1] or ("train",)) * plan.fold_count)
        self._is_automatic &= plan.is_automatic
        self._has_conflict = self._find_conflicted_videos()

    def create_result(self) -> SplitResult:
        """Assign the missing splits, and number the groups."""
        known_scene_classes: set[str] = set()
        if self._plan.is_automatic:
            self._check_group_values()
            known_scene_classes = self._assign_new_videos()

        is_used = self._is_video & self._create_mask(map(has_usable_split, self._splits))
        groups = self._graph.find_groups(is_used)
        resampled_classes = set(known_scene_classes)
        if self._plan.source_splits:
            resampled_classes |= self._select_shared_classes(self._find_single_scene_classes(is_used), is_used)
        split_groups = self._graph.find_groups(is_used, self._select_videos(resampled_classes))

        video_count = len(self._videos)
        duplicate_ids = _renumber_ids(self._graph.duplicate_ids[:video_count])
        copy_counts = Counter(duplicate_ids)
        return SplitResult(
            splits=[self._get_published_splits(node) for node in range(video_count)],
            groups=self._number_groups(groups, is_used),
            split_groups=self._number_groups(split_groups, is_used),
            duplicate_sets=[number if copy_counts[number] > 1 else None for number in duplicate_ids],
            known_scene_classes=sorted(known_scene_classes),
            history=[*self._removed_entries, *self._create_history_entries()],
        )

    def _match_edited_videos(self) -> None:
        """Give a new video the history of a removed one that it is a copy of, or whose time span it overlaps."""
        entries_by_duplicate_id = {}
        spans_by_path = defaultdict(list)
        for node, entry in enumerate(self._removed_entries, len(self._videos)):
            entries_by_duplicate_id[self._graph.duplicate_ids[node]] = entry
            path, span = parse_video_id(entry.id)
            spans_by_path[path].append((span, entry))
        for node, video in enumerate(self._videos):
            if self._previous[node] or not self._removed_entries:
                continue
            path, span = parse_video_id(video.id)
            # With the same span but other frames, the file was replaced, and may show anything.
            overlapping_entries = (
                entry
                for other_span, entry in reversed(spans_by_path.get(path, []))
                if other_span != span
                and other_span.start_seconds < span.end_seconds
                and span.start_seconds < other_span.end_seconds
            )
            copy_entry = entries_by_duplicate_id.get(self._graph.duplicate_ids[node])
            self._previous[node] = copy_entry or next(overlapping_entries, None)

    def _is_valid(self, entry: HistoryEntry, node: int) -> bool:
        """Return whether `node` can keep the splits of `entry`. It cannot join a split that the source defines."""
        if len(entry.splits) != self._plan.fold_count or not set(entry.splits).isdisjoint(self._plan.source_splits):
            return False
        if node >= len(self._videos):
            return True
        video = self._videos[node]
        if "test" in entry.splits and video.source_splits and not self._plan.options.test_fraction:
            return False  # The user moved it from test to train.
        return entry.splits != self._unused_splits or entry.group_values == video.group_values

    def _find_conflicted_videos(self) -> Mask:
        """Return whether each video has an automatic split and a copy with other labels."""
        duplicate_ids = self._graph.duplicate_ids[: len(self._videos)].tolist()
        labels = (video.labels if _is_usable(video) else () for video in self._videos)
        has_conflict = np.zeros(self._node_count, bool)
        for nodes in find_label_conflicts(labels, duplicate_ids):
            has_conflict[nodes] = not all(self._is_legacy(node) for node in nodes)
        return has_conflict & self._is_automatic

    def _check_group_values(self) -> None:
        """Raise `UserError` if a new or changed `group` value ties videos that have different splits."""
        nodes_by_value = defaultdict(list)
        new_values = []
        all_videos: list[SplitCandidate | HistoryEntry] = [*self._videos, *self._removed_entries]
        for node in np.flatnonzero(self._find_assigned_nodes()).tolist():
            entry = self._previous[node]
            assert entry is not None
            previous_values = {normalize_group_value(value) for value in entry.group_values or ()}
            for value in all_videos[node].group_values or ():
                # Format 1 did not record the values, but it kept each spelling on one side.
                key = value if entry.group_values is None else normalize_group_value(value)
                nodes_by_value[key].append(node)
                if key not in previous_values:
                    new_values.append((key, value))

        examples = []
        for key, value in dict(new_values).items():
            ids_by_splits = {self._splits[node]: all_videos[node].id for node in nodes_by_value[key]}
            if len(ids_by_splits) > 1:
                examples.append(f"“{value}” ({' and '.join(list(ids_by_splits.values())[:2])})")
        if examples:
            raise UserError(
                f"The dataset's split separates the videos of {pluralize(len(examples), 'new or changed group')}: "
                f"{format_truncated_list(examples)}. Add --resplit to publish a new version with a fresh split."
            )

    def _assign_new_videos(self) -> set[str]:
        """Give splits to the videos that have none, and return the classes whose scenes are on both sides."""
        is_assigned = self._find_assigned_nodes()
        is_new = self._is_video & self._is_automatic & self._create_mask(not splits for splits in self._splits)
        single_scene_classes = self._find_single_scene_classes(is_assigned | is_new)
        if single_scene_classes and is_assigned.any():
            single_scene_classes -= self._find_classes_split_by_scene(is_assigned)
        single_scene_classes.update(self._plan.known_scene_classes)

        if is_assigned.any() and is_new.any():
            ignores_scene = self._select_videos(single_scene_classes)
            groups = self._extend_assigned_groups(is_assigned, is_new, ignores_scene)
            self._distribute_videos(groups, is_new & self._create_mask(not splits for splits in self._splits))
        elif is_new.any():
            single_scene_classes = self._create_fresh_split(is_new, single_scene_classes)
        shared_classes = self._select_shared_classes(single_scene_classes, self._find_assigned_nodes())
        return shared_classes.union(self._plan.known_scene_classes)

    def _create_fresh_split(self, is_new: Mask, single_scene_classes: set[str]) -> set[str]:
        """Split the videos of `is_new`, and return the classes whose scenes it had to ignore."""
        groups = self._graph.find_groups(is_new, self._select_videos(single_scene_classes))
        group_count = len(np.unique(groups[is_new & ~self._has_conflict]))
        required_count = len(self._plan.get_fractions())
        require(
            self._plan.fold_count == 1 or group_count >= required_count,
            f"--num-folds {self._plan.fold_count} requires at least {required_count} groups, but the videos form "
            f"{group_count}. Videos are one group if they share a scene, a recording or a `group` value. "
            "Use fewer folds.",
        )
        self._distribute_videos(groups, is_new)
        if required_count > 1 and all(self._splits[node] == self._train_splits for node in np.flatnonzero(is_new)):
            # Every scene has all the videos of some class, so none can be held out.
            self._distribute_videos(self._graph.find_groups(is_new, ignores_scene=True), is_new)
            return {name for node in np.flatnonzero(is_new) for name in self._classes[node]}
        return single_scene_classes

    def _extend_assigned_groups(self, is_assigned: Mask, is_new: Mask, ignores_scene: Mask) -> Indices:
        """Give each new video the splits of the videos that it is tied to, or "unused" if it would join two sides.

        Returns:
            The group of each node, in the graph without those unused videos.
        """
        # A side is a distinct value of the splits. The lower it is, the more folds train on it.
        distinct_splits = sorted(set(self._splits), key=lambda splits: (-splits.count("train"), splits))
        sides_by_splits = {splits: side for side, splits in enumerate(distinct_splits)}
        sides = np.array([sides_by_splits[splits] for splits in self._splits])
        # A scene or recording that is already on two sides, as in a split from format 1, counts as a training one.
        assigned_groups = self._graph.find_groups(is_assigned, ignores_scene)
        ignores_scene = ignores_scene | (sides > _compute_group_minimum(sides, assigned_groups))
        sides = _compute_group_minimum(sides, self._graph.find_groups(is_assigned, ignores_scene))
        sides[~is_assigned] = _NO_SIDE

        is_member = is_assigned | is_new
        groups = self._graph.find_groups(is_member, ignores_scene)
        nodes_by_group = defaultdict(list)
        for node in np.flatnonzero(_compute_group_sides(sides, groups) == _SEVERAL_SIDES).tolist():
            nodes_by_group[groups[node]].append(node)
        for nodes in nodes_by_group.values():
            is_member[self._find_bridges(np.array(nodes), sides, ignores_scene)] = False

        groups = self._graph.find_groups(is_member, ignores_scene)
        group_sides = _compute_group_sides(sides, groups)
        for node in np.flatnonzero(is_new).tolist():
            if not is_member[node] or group_sides[node] == _SEVERAL_SIDES:
                self._splits[node] = self._unused_splits
            elif group_sides[node] != _NO_SIDE:
                self._splits[node] = distinct_splits[group_sides[node]]
        return groups

    def _find_bridges(self, nodes: Indices, sides: Indices, ignores_scene: Mask) -> list[int]:
        """Return the new videos to omit from the group `nodes`, so that it separates into its `sides`.

        It adds the new videos in batches, and bisects each batch that joins two sides.
        """
        kept_nodes = nodes[sides[nodes] != _NO_SIDE]
        batches = [nodes[sides[nodes] == _NO_SIDE]]
        bridges = []
        for _ in range(min(_MAX_BRIDGE_TRIALS, _MAX_BRIDGE_COMPARISONS // len(nodes) ** 2)):
            if not batches:
                break
            batch = batches.pop()
            trial_nodes = np.concatenate([batch, kept_nodes])
            trial_groups = self._graph.find_subset_groups(trial_nodes, ignores_scene)
            if _SEVERAL_SIDES not in _compute_group_sides(sides[trial_nodes], trial_groups)[: len(batch)]:
                kept_nodes = trial_nodes
            elif len(batch) == 1:
                bridges += batch.tolist()
            else:
                batches += reversed(np.array_split(batch, 2))
        return bridges + [node for batch in batches for node in batch.tolist()]

    def _distribute_videos(self, groups: Indices, is_pending: Mask) -> None:
        """Give splits to the `groups` of the videos of `is_pending`, so that all videos approach the fractions."""
        nodes_by_group = defaultdict(list)
        for node in sorted(np.flatnonzero(is_pending).tolist(), key=self._get_content_key):
            nodes_by_group[groups[node]].append(node)
            self._splits[node] = self._train_splits
        scored_groups = [nodes for nodes in nodes_by_group.values() if not self._has_conflict[nodes].all()]

        fixed_nodes = defaultdict(list)
        for node in np.flatnonzero(self._is_video & self._is_automatic & ~is_pending).tolist():
            fixed_nodes[self._splits[node]].append(node)
        fractions = self._plan.get_fractions()
        partitions = [
            Partition(fraction, "train" in splits, self._count_classes(fixed_nodes[splits]))
            for splits, fraction in fractions.items()
        ]
        group_counts = [self._count_classes(nodes) for nodes in scored_groups]
        partition_indices = distribute_groups(group_counts, partitions, self._plan.options.split_seed)
        partition_splits = list(fractions)
        for nodes, partition_index in zip(scored_groups, partition_indices, strict=True):
            for node in nodes:
                self._splits[node] = partition_splits[partition_index]

    def _find_single_scene_classes(self, is_member: Mask) -> set[str]:
        """Return the classes whose videos among `is_member` can be split by recording, but not by scene."""
        groups = self._graph.find_groups(is_member)
        recordings = self._graph.find_groups(is_member, ignores_scene=True)
        classes = set()
        for name, nodes in self._list_nodes_by_class(is_member).items():
            min_count = min(MIN_OTHER_SCENE_FRACTION * len(nodes), MIN_OTHER_SCENE_VIDEOS)
            other_scene_count = _count_outside_largest(groups[nodes])
            other_recording_count = _count_outside_largest(recordings[nodes])
            if other_scene_count < min_count <= other_recording_count or other_scene_count == 0 < other_recording_count:
                classes.add(name)
        return classes

    def _find_classes_split_by_scene(self, is_assigned: Mask) -> set[str]:
        """Return the classes that stay split by scene, even if an update joins or removes their scenes."""
        recordings = self._graph.find_groups(is_assigned, ignores_scene=True)
        nodes_by_class = self._list_nodes_by_class(is_assigned)
        classes = {name for name, nodes in nodes_by_class.items() if _count_outside_largest(recordings[nodes])}
        return classes - self._select_shared_classes(self._find_single_scene_classes(is_assigned), is_assigned)

    def _select_shared_classes(self, classes: set[str], is_member: Mask) -> set[str]:
        """Return those of `classes` that have a video in a group of `is_member` with different splits."""
        if not classes:
            return set()
        groups = self._graph.find_groups(is_member).tolist()
        nodes = np.flatnonzero(is_member).tolist()
        side_counts = Counter(group for group, _ in {(groups[node], self._splits[node]) for node in nodes})
        return classes & {name for node in nodes if side_counts[groups[node]] > 1 for name in self._classes[node]}

    def _number_groups(self, groups: Indices, is_used: Mask) -> list[int]:
        """Number `groups` from 0. A video without a usable split takes the group of a video that it is tied to."""
        if not is_used[self._is_video].all():
            components = self._graph.find_groups(self._is_video)
            ranks = np.arange(self._node_count) + self._node_count * ~is_used
            representatives = _compute_group_minimum(ranks, components) % self._node_count
            groups = np.where(is_used, groups, groups[representatives])
        return _renumber_ids(groups[self._is_video])

    def _get_published_splits(self, node: int) -> Splits:
        if not self._has_conflict[node]:
            return self._splits[node]
        return tuple("unused" if split in HELD_OUT_SPLITS else split for split in self._splits[node])

    def _create_history_entries(self) -> list[HistoryEntry]:
        return [
            HistoryEntry(
                video.id, self._splits[node], video.rgb, self._classes[node], video.group_values, self._is_legacy(node)
            )
            for node, video in enumerate(self._videos)
            if _is_usable(video)
        ]

    def _find_assigned_nodes(self) -> Mask:
        return self._is_automatic & self._create_mask(map(has_usable_split, self._splits))

    def _select_videos(self, classes: set[str]) -> Mask:
        return self._create_mask(not classes.isdisjoint(names) for names in self._classes)

    def _list_nodes_by_class(self, is_member: Mask) -> dict[str, list[int]]:
        nodes_by_class = defaultdict(list)
        for node in np.flatnonzero(is_member).tolist():
            for name in self._classes[node]:
                nodes_by_class[name].append(node)
        return nodes_by_class

    def _count_classes(self, nodes: Iterable[int]) -> Counter[str | None]:
        return Counter(name for node in nodes if not self._has_conflict[node] for name in (None, *self._classes[node]))

    def _get_content_key(self, node: int) -> tuple[int, float, float, str]:
        video = self._videos[node]
        _, span = parse_video_id(video.id)
        return video.size_bytes, span.start_seconds, span.end_seconds, video.rgb.checksum

    def _is_legacy(self, node: int) -> bool:
        entry = self._previous[node]
        return entry is not None and entry.is_legacy

    def _create_mask(self, values: Iterable[bool]) -> Mask:
        return np.fromiter(values, bool, self._node_count)


def _is_usable(video: SplitCandidate) -> bool:
    return not video.source_splits or has_usable_split(video.source_splits)


def _count_outside_largest(group_ids: Indices) -> int:
    """Return the number of `group_ids` that differ from the most frequent one."""
    return len(group_ids) - int(np.unique(group_ids, return_counts=True)[1].max())


def _compute_group_minimum(values: Indices, group_ids: Indices) -> Indices:
    """Return, for each of `values`, the minimum of the values with the same item of `group_ids`."""
    minimums = np.full(len(values), values.max())
    np.minimum.at(minimums, group_ids, values)
    return minimums[group_ids]


def _compute_group_sides(sides: Indices, group_ids: Indices) -> Indices:
    """Return the side of each node's group in `group_ids`: one of `sides`, `_NO_SIDE` or `_SEVERAL_SIDES`."""
    highest_sides = -_compute_group_minimum(-sides, group_ids)
    lowest_sides = _compute_group_minimum(np.where(sides == _NO_SIDE, highest_sides, sides), group_ids)
    return np.where(lowest_sides == highest_sides, highest_sides, _SEVERAL_SIDES)


def _renumber_ids(ids: Indices) -> list[int]:
    """Replace `ids` with 0, 1, 2 and so on, in order of first occurrence."""
    numbers: dict[int, int] = {}
    return [numbers.setdefault(value, len(numbers)) for value in ids.tolist()]
