"""Reads the layouts of the saliency benchmarks, where each video has a `maps` and a `fixation` directory."""

from collections import Counter
from collections.abc import Iterable, Sequence

from kinoray.annotations.directory_index import DirectoryEntry, DirectoryIndex
from kinoray.annotations.gaze import GazeDirectories
from kinoray.annotations.label_file import AnnotationRow, Annotations, LabelFile, parse_directory_splits
from kinoray.annotations.split_directories import read_directory_splits
from kinoray.errors import format_truncated_list, pluralize, require
from kinoray.hashing import compute_digest

_DHF1K_LAST_TRAIN_NUMBER = 600
_DHF1K_LAST_VAL_NUMBER = 700
_DHF1K_MAX_DIGITS = 4
_FIXATION_DIRECTORY_NAMES = ("fixation", "fixations")


def find_gaze_directories(index: DirectoryIndex) -> dict[str, GazeDirectories]:
    """Return every `maps` directory in `index` with its `fixation` directory, keyed by the path of their parent."""
    sequences_by_path = {entry.path.casefold(): entry for entry in index.image_sequences}
    gaze_by_parent = {}
    for maps in index.image_sequences:
        parent, slash, name = maps.path.rpartition("/")
        # A `maps` directory inside `fixation` belongs to the fixations, and is not another clip.
        if name.casefold() != "maps" or parent.casefold().endswith(_FIXATION_DIRECTORY_NAMES):
            continue
        sibling_paths = (f"{parent}{slash}{sibling}".casefold() for sibling in _FIXATION_DIRECTORY_NAMES)
        fixations = next((sequences_by_path[path] for path in sibling_paths if path in sequences_by_path), None)
        gaze_by_parent[parent] = GazeDirectories(
            map_directory=index.root / maps.path,
            fixation_directory=index.root / fixations.path if fixations else None,
            fingerprint=compute_digest(maps.fingerprint, fixations.fingerprint if fixations else None),
        )
    return gaze_by_parent


def list_non_gaze_sequences(index: DirectoryIndex) -> list[DirectoryEntry]:
    """Return the image sequences in `index` that contain video frames instead of maps or fixations."""
    gaze_paths = set()
    for gaze in find_gaze_directories(index).values():
        if gaze.fixation_directory:
            gaze_paths |= {gaze.map_directory, gaze.fixation_directory}
    return [entry for entry in index.image_sequences if index.root / entry.path not in gaze_paths]


def is_dhf1k_layout(index: DirectoryIndex, label_index: DirectoryIndex) -> bool:
    """Return whether `index` has video files, and `label_index` numbered annotations in one non-split directory."""
    if not index.videos or not _has_fixations(label_index):
        return False
    paths = list(find_gaze_directories(label_index))
    parents = {path.rpartition("/")[0] for path in paths}
    return len(parents) == 1 and all(map(_parse_dhf1k_number, paths)) and not parse_directory_splits(paths[0])


def is_clip_layout(index: DirectoryIndex, label_index: DirectoryIndex) -> bool:
    """Return whether `label_index` has any directory with both maps and fixations. `index` is unused."""
    return _has_fixations(label_index)


def read_dhf1k(label_directories: Sequence[LabelFile], index: DirectoryIndex) -> Annotations:
    """Pair `video/001.AVI` with `annotation/0001`. The number determines the split.

    Args:
        label_directories: The directory given as --labels, or nothing if the annotations are under `index`.
        index: The videos.
    """
    gaze_by_path = _read_gaze_directories(label_directories, index)
    _check_unique_numbers(gaze_by_path)
    _check_unique_numbers(entry.path for entry in index.videos)

    unpaired_gaze = {_parse_dhf1k_number(path): gaze for path, gaze in gaze_by_path.items()}
    rows = []
    for entry in index.videos:
        if number := _parse_dhf1k_number(entry.path):
            gaze = unpaired_gaze.pop(number, None)
            rows.append(AnnotationRow(entry.path, splits=(_get_dhf1k_split(number),), gaze=gaze))
    # These videos do not exist, so the listing reports them as missing.
    rows += [AnnotationRow(f"{number:03}.AVI", gaze=gaze) for number, gaze in unpaired_gaze.items() if number]
    return Annotations(rows)


def read_clip_directories(label_directories: Sequence[LabelFile], index: DirectoryIndex) -> Annotations:
    """Pair `<clip>/maps` with `<clip>/images`, or else with the video file named after the clip.

    A parent directory may determine the split. The parameters are those of `read_dhf1k`.
    """
    unpaired_sequences = {entry.path.casefold(): entry.path for entry in index.image_sequences}
    gaze_by_path = _read_gaze_directories(label_directories, index)
    clip_splits = read_directory_splits([clip_path.split("/")[:-1] for clip_path in gaze_by_path])
    rows = []
    for (clip_path, gaze), splits in zip(gaze_by_path.items(), clip_splits, strict=True):
        name = unpaired_sequences.pop(f"{clip_path}/images".lstrip("/").casefold(), None)
        if name is None:
            name = clip_path if _is_video_file(clip_path, index) else clip_path.rpartition("/")[2]
        rows.append(AnnotationRow(name, splits=splits, gaze=gaze))

    warnings = []
    skipped_paths = [path for key, path in unpaired_sequences.items() if key.endswith("/images")]
    if skipped_paths:
        warnings.append(
            f"Skipped {pluralize(len(skipped_paths), 'clip')} without maps: {format_truncated_list(skipped_paths)}."
        )
    return Annotations(rows, warnings=warnings)


def _read_gaze_directories(label_directories: Sequence[LabelFile], index: DirectoryIndex) -> dict[str, GazeDirectories]:
    label_index = DirectoryIndex(label_directories[0].path) if label_directories else index
    require(
        _has_fixations(label_index),
        f"{label_index.root} contains no directory with the subdirectories `maps` and `fixation`.",
    )
    return find_gaze_directories(label_index)


def _has_fixations(index: DirectoryIndex) -> bool:
    return any(gaze.fixation_directory for gaze in find_gaze_directories(index).values())


def _is_video_file(path: str, index: DirectoryIndex) -> bool:
    entry = index.find_entry(path)
    return entry is not None and not entry.is_image_sequence


def _parse_dhf1k_number(path: str) -> int | None:
    stem = path.rpartition("/")[2].partition(".")[0]
    return int(stem) if stem.isdecimal() and len(stem) <= _DHF1K_MAX_DIGITS else None


def _get_dhf1k_split(number: int) -> str:
    if number <= _DHF1K_LAST_TRAIN_NUMBER:
        return "train"
    return "val" if number <= _DHF1K_LAST_VAL_NUMBER else "test"


def _check_unique_numbers(paths: Iterable[str]) -> None:
    counts = Counter(map(_parse_dhf1k_number, paths))
    duplicates = [number for number, count in counts.items() if number and count > 1]
    require(
        not duplicates,
        f"Video numbers are unique in the DHF1K layout, but these are repeated: {format_truncated_list(duplicates)}. "
        "Try --layout clips.",
    )
