"""Tells the user how a dataset is split, and what would make its scores misleading."""

from collections import Counter
from collections.abc import Collection, Sequence

from kinoray.console import print_info, print_warning
from kinoray.data.schema import HELD_OUT_SPLITS, KNOWN_SCENES_NOTE, IndexEntry, Manifest
from kinoray.errors import format_truncated_list, pluralize
from kinoray.pipelines.splits import SplitPlan, find_label_conflicts

_RESPLIT_HINT = "For a fresh split, add --resplit."


def print_split_report(
    entries: Sequence[IndexEntry], manifest: Manifest, plan: SplitPlan, source_unused_ids: Collection[str]
) -> None:
    """Print the report on the version with `manifest` and the index `entries`.

    Args:
        entries: The index.
        manifest: The manifest.
        plan: The splits that were to be created.
        source_unused_ids: The videos that the source itself leaves unused.
    """
    if plan.is_automatic and any("train" in entry.splits for entry in entries):
        print_info(_describe_automatic_split(entries, manifest))
    conflicts = find_label_conflicts([entry.labels for entry in entries], [entry.duplicate_set for entry in entries])
    explained_ids = {*source_unused_ids, *(entries[index].id for indices in conflicts for index in indices)}
    warnings = [
        _describe_known_scenes(manifest),
        _describe_label_conflicts([[entries[index] for index in indices] for indices in conflicts]),
        _describe_bridges([entry for entry in entries if entry.id not in explained_ids]),
        *_describe_missing_classes(entries, manifest, plan),
        _describe_duplicates(entries, manifest.fold_count),
        _describe_shared_groups(entries, manifest),
    ]
    for warning in filter(None, warnings):
        print_warning(warning)


def _describe_automatic_split(entries: Sequence[IndexEntry], manifest: Manifest) -> str:
    counts = Counter(entry.splits[0] for entry in entries)
    sizes = ", ".join(f"{counts[split]:,} {split}" for split in ("train", *HELD_OUT_SPLITS) if counts[split])
    if manifest.fold_count > 1:
        sizes += f" in the first of {manifest.fold_count} folds"
    groups = pluralize(len({entry.split_group for entry in entries}), "group")
    return f"The videos form {groups} by recording and scene. Automatic stratified split: {sizes}."


def _describe_known_scenes(manifest: Manifest) -> str | None:
    if not manifest.split or not manifest.has_known_scenes_only:
        return None
    classes = [name for name in manifest.split.known_scene_classes if name]
    if not classes or set(classes) >= set(manifest.classes):
        return KNOWN_SCENES_NOTE
    return f"{KNOWN_SCENES_NOTE} This applies to {format_truncated_list(classes)}."


def _describe_label_conflicts(conflicts: Sequence[Sequence[IndexEntry]]) -> str | None:
    if not conflicts:
        return None
    examples = [" = ".join(entry.id for entry in copies[:3]) for copies in conflicts]
    is_scored = any(split in HELD_OUT_SPLITS for copies in conflicts for entry in copies for split in entry.splits)
    outcome = "The existing split holds out some of them." if is_scored else "They are kept out of val and test."
    return (
        f"Label conflict: {pluralize(len(conflicts), 'video')} with copies that have different labels: "
        f"{format_truncated_list(examples)}. {outcome} Remove the copies with the wrong label."
    )


def _describe_bridges(entries: Sequence[IndexEntry]) -> str | None:
    unused_ids = [entry.id for entry in entries if set(entry.splits) == {"unused"}]
    if not unused_ids:
        return None
    return (
        f"{pluralize(len(unused_ids), 'added video')} with ties to both sides of the existing split, and therefore "
        f"unused: {format_truncated_list(unused_ids)}. {_RESPLIT_HINT}"
    )


def _describe_missing_classes(entries: Sequence[IndexEntry], manifest: Manifest, plan: SplitPlan) -> list[str]:
    """Describe the classes that a split lacks in any fold, and the automatic splits that are empty."""
    folds = range(manifest.fold_count)
    labels_by_split: dict[tuple[str, int], set[int]] = {}
    for entry in entries:
        for fold, split in enumerate(entry.splits):
            labels_by_split.setdefault((split, fold), set()).update(entry.labels)
    trained_labels = set().union(*(labels_by_split.get(("train", fold), ()) for fold in folds))
    planned_splits = {split for splits in plan.get_fractions() for split in splits} if plan.is_automatic else set()
    in_some_fold = " in some fold" if manifest.fold_count > 1 else ""

    def list_missing_classes(split: str, expected_labels: Collection[int]) -> list[str]:
        common_labels = set.intersection(*(labels_by_split.get((split, fold), set()) for fold in folds))
        return [manifest.classes[label] for label in sorted(expected_labels) if label not in common_labels]

    warnings = []
    if names := list_missing_classes("train", range(len(manifest.classes))):
        classes = pluralize(len(names), "class")
        warnings.append(f"{classes} without a training video{in_some_fold}: {format_truncated_list(names)}.")
    for split in HELD_OUT_SPLITS:
        is_empty = any((split, fold) not in labels_by_split for fold in folds)
        if is_empty and split in planned_splits and ("train", 0) in labels_by_split:
            warnings.append(
                f"The {split} split is empty{in_some_fold}: there are too few groups, or the videos keep the splits "
                f"that they had before. Add videos of other recordings, or add --resplit."
            )
        elif labels_by_split.get((split, 0)) and (names := list_missing_classes(split, trained_labels)):
            warnings.append(
                f"{pluralize(len(names), 'class')} without a {split} video{in_some_fold}, which {split} scores "
                f"therefore do not cover: {format_truncated_list(names)}."
            )
    return warnings


def _describe_duplicates(entries: Sequence[IndexEntry], fold_count: int) -> str | None:
    pairs = _find_shared_videos(entries, [entry.duplicate_set for entry in entries], fold_count)
    if not pairs:
        return None
    examples = [f"{train_id} = {held_out_id}" for held_out_id, train_id in pairs.items()]
    return (
        f"{pluralize(len(pairs), 'video')} in both the training split and the validation or test split: "
        f"{format_truncated_list(examples)}."
    )


def _describe_shared_groups(entries: Sequence[IndexEntry], manifest: Manifest) -> str | None:
    groups = [entry.split_group if manifest.has_known_scenes_only else entry.group for entry in entries]
    pairs = _find_shared_videos(entries, groups, manifest.fold_count)
    if not pairs:
        return None
    held_out_count = sum(not set(entry.splits).isdisjoint(HELD_OUT_SPLITS) for entry in entries)
    examples = [f"{held_out_id} with {train_id}" for held_out_id, train_id in pairs.items()]
    outcome = "The split is kept."
    if manifest.split_kind == "automatic":
        outcome = f"The split of the earlier version is kept. {_RESPLIT_HINT}"
    return (
        f"A recording, group or scene is shared with training by {len(pairs):,} of {held_out_count:,} val and test "
        f"videos: {format_truncated_list(examples, 2)}. {outcome}"
    )


def _find_shared_videos(entries: Sequence[IndexEntry], keys: Sequence[int | None], fold_count: int) -> dict[str, str]:
    """Map the id of each held-out video to that of a training video with the same item of `keys`, in any fold."""
    keyed_entries = [(key, entry) for key, entry in zip(keys, entries, strict=True) if key is not None]
    pairs = {}
    for fold in range(fold_count):
        train_ids = {key: entry.id for key, entry in keyed_entries if entry.splits[fold] == "train"}
        for key, entry in keyed_entries:
            if entry.splits[fold] in HELD_OUT_SPLITS and key in train_ids:
                pairs[entry.id] = train_ids[key]
    return pairs
