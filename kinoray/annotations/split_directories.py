"""Reads splits from the names of the directories that videos are in, at any depth."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import takewhile

from kinoray.annotations.directory_index import DirectoryIndex
from kinoray.annotations.label_file import AnnotationRow, Annotations, parse_split_name
from kinoray.errors import format_truncated_list, pluralize, require


def find_split_depths(parent_lists: Sequence[list[str]]) -> list[int | None]:
    """Return the depth of the directory that gives each video's split, or None for a video without one.

    `parent_lists` has each video's directories, outermost first. A directory that contains all the videos, such as
    `training_data/`, counts only if those below it define no splits. A `train` directory among others is not a
    split unless there is also a `val` or `test` directory.
    """
    common_levels = takewhile(lambda names: len(set(names)) == 1, zip(*parent_lists, strict=False))
    common_parents = [names[0] for names in common_levels]
    common_depths = [depth for depth, name in enumerate(common_parents) if parse_split_name(name)]
    depths = []
    splits = set()
    for parents in parent_lists:
        candidates = range(len(common_parents), len(parents))
        depth = next((depth for depth in candidates if parse_split_name(parents[depth])), None)
        depths.append(depth)
        if depth is not None:
            splits.add(parse_split_name(parents[depth]))
    if None not in depths or (splits - {"train"} and not common_depths):
        return depths
    return [max(common_depths, default=None)] * len(parent_lists)


def read_directory_splits(parent_lists: Sequence[list[str]]) -> list[tuple[str, ...]]:
    """Return the split that `find_split_depths` finds in each of `parent_lists`, as `AnnotationRow.splits`."""
    splits = (
        None if depth is None else parse_split_name(parents[depth])
        for parents, depth in zip(parent_lists, find_split_depths(parent_lists), strict=True)
    )
    return [(split,) if split else () for split in splits]


def exclude_stray_videos(annotations: Annotations, stray_names: Collection[str]) -> Annotations:
    """Return `annotations` with the split "unused" for `stray_names`, which are outside the split directories.

    Such a video could be a copy of a held-out one. Without a `train` directory, though, they are the training videos.

    Raises:
        UserError: If they are the majority.
    """
    if not stray_names or not any(row.splits == ("train",) for row in annotations.rows):
        return annotations
    videos = f"{pluralize(len(stray_names), 'video')} outside the train, val and test directories"
    names = format_truncated_list(stray_names)
    require(
        2 * len(stray_names) <= len({row.name for row in annotations.rows}),
        f"Found {videos}: {names}. Move them into those directories, or list the videos in a table with a `split` "
        "column. For an automatic split, rename the directories.",
    )
    rows = [replace(row, splits=("unused",)) if row.name in stray_names else row for row in annotations.rows]
    return replace(annotations, rows=rows, warnings=[*annotations.warnings, f"Found {videos}, and not used: {names}."])


def infer_splits_from_directories(
    annotations: Annotations, index: DirectoryIndex, ignore_extension: bool = False
) -> Annotations:
    """Return `annotations` with the splits of the videos' directories, for label files without a split column.

    Args:
        annotations: The rows, whose splits, if any, come from the names of the label files.
        index: The videos.
        ignore_extension: The argument for `DirectoryIndex.find_entry`.
    """
    paths_by_name = {
        row.name: entry.path for row in annotations.rows if (entry := index.find_entry(row.name, ignore_extension))
    }
    existing_rows = [row for row in annotations.rows if row.name in paths_by_name]
    parent_lists = _list_non_class_parents(existing_rows, [paths_by_name[row.name] for row in existing_rows])
    splits_by_name = dict(zip((row.name for row in existing_rows), read_directory_splits(parent_lists), strict=True))
    split_pairs = {(row.splits, splits_by_name[row.name]) for row in existing_rows}
    if not _should_use_directories(split_pairs):
        return annotations

    has_one_file_split = len({row.splits for row in annotations.rows}) == 1
    stray_names = dict.fromkeys(name for name, splits in splits_by_name.items() if not splits and has_one_file_split)
    rows = [
        replace(row, splits=() if row.name in stray_names else splits_by_name.get(row.name) or row.splits)
        for row in annotations.rows
    ]
    note = "The labels have no split column, so the splits were taken from the videos' directories."
    return exclude_stray_videos(replace(annotations, rows=rows, notes=[*annotations.notes, note]), stray_names)


def _list_non_class_parents(rows: Sequence[AnnotationRow], paths: Sequence[str]) -> list[list[str]]:
    """Return the directories of each of `paths`, except those named after a label of all of their `rows`."""
    parent_lists = [path.split("/")[:-1] for path in paths]
    non_class_directories = set()
    for row, parents in zip(rows, parent_lists, strict=True):
        labels = {label.casefold() for label in row.labels}
        non_class_directories |= {
            tuple(parents[:depth]) for depth, name in enumerate(parents, 1) if name.casefold() not in labels
        }
    return [
        [name for depth, name in enumerate(parents, 1) if tuple(parents[:depth]) in non_class_directories]
        for parents in parent_lists
    ]


def _should_use_directories(split_pairs: set[tuple[tuple[str, ...], tuple[str, ...]]]) -> bool:
    """Decide between a video's split by the name of its label file and by its directory, given all such pairs.

    `training_data.csv` may well list every split. In contrast, a `train.csv` and a `val.csv` that contradict the
    directories are a split that replaces them.
    """
    file_splits = {file_split for file_split, _ in split_pairs}
    conflicts = {pair for pair in split_pairs if pair[1] and pair[0] != pair[1]}
    if not conflicts:
        return False
    if len(file_splits) == 1:
        return file_splits == {()} or len(split_pairs) > 1
    return all(
        file_split == ("train",) and directory_split not in file_splits for file_split, directory_split in conflicts
    )
