"""Reads the label files of the public action recognition benchmarks, as their authors distribute them.

That includes the list files of TSM (`directory frame_count label`) and MMAction2 (`video label...`).
Each `read_*` function takes the label `files` that the matching `is_*` function accepted and the `index` of the videos.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from kinoray.annotations.delimited_table import read_table
from kinoray.annotations.directory_index import DirectoryEntry, DirectoryIndex
from kinoray.annotations.label_file import AnnotationRow, Annotations, LabelFile, read_class_list
from kinoray.annotations.label_table import parse_row_span, parse_row_splits
from kinoray.annotations.split_directories import infer_splits_from_directories
from kinoray.errors import UserError, format_truncated_list, require

_UCF101_LIST_PATTERN = r"(train|test)list0(\d)\.txt"
_HMDB51_LIST_PATTERN = r"(.+)_test_split(\d)\.txt"
_HMDB51_SPLITS = ("unused", "train", "val")  # indexed by the code on each line
_OFFICIAL_SPLITS_NOTE = "The official test lists are stored as the `val` split. Select an official split with --fold."

# Maps a video's (path, label) to its split in each fold. Folds are numbered from 1.
type _FoldSplits = dict[tuple[str, str], dict[int, str]]

_MIN_PLAUSIBLE_FRAME_COUNT = 8
_MAX_CLASS_COUNT = 100_000


def is_ucf101_list(file: LabelFile) -> bool:
    """Return whether `file` is named like `trainlist01.txt` or `testlist01.txt`."""
    return re.fullmatch(_UCF101_LIST_PATTERN, file.lowercase_name) is not None


def read_ucf101(files: Sequence[LabelFile], index: DirectoryIndex) -> Annotations:
    """Return every fold in the directory of `files`, with the class order of its `classInd.txt`."""
    fold_splits: _FoldSplits = defaultdict(dict)
    for file in files[0].find_siblings(_UCF101_LIST_PATTERN):
        official_split, fold = re.findall(_UCF101_LIST_PATTERN, file.lowercase_name)[0]
        for line_number, line in file.iter_lines():
            path = line.split()[0].replace("\\", "/")
            label, slash, _ = path.partition("/")
            if not slash:
                raise file.create_error(line_number, f"expected `Class/video.avi`, got “{line}”.")
            fold_splits[path, label][int(fold)] = "train" if official_split == "train" else "val"
    class_files = files[0].find_siblings(r"classind\.txt")
    classes = [line.split()[-1] for file in class_files for _, line in file.iter_lines()]
    return Annotations(_create_fold_rows(fold_splits), classes, notes=[_OFFICIAL_SPLITS_NOTE])


def is_hmdb51_list(file: LabelFile) -> bool:
    """Return whether `file` is named like `climb_test_split1.txt`."""
    return re.fullmatch(_HMDB51_LIST_PATTERN, file.lowercase_name) is not None


def read_hmdb51(files: Sequence[LabelFile], index: DirectoryIndex) -> Annotations:
    """Return every class and fold in the directory of `files`."""
    fold_splits: _FoldSplits = defaultdict(dict)
    for file in files[0].find_siblings(_HMDB51_LIST_PATTERN):
        label, fold = re.findall(_HMDB51_LIST_PATTERN, file.path.name, re.IGNORECASE)[0]
        for line_number, line in file.iter_lines():
            match = re.fullmatch(r"(.+?)\s+([012])", line)
            if match is None:
                raise file.create_error(line_number, f"expected a file name followed by 0, 1 or 2, got “{line}”.")
            name, split_code = match.groups()
            fold_splits[f"{label}/{name}", label][int(fold)] = _HMDB51_SPLITS[int(split_code)]
    return Annotations(_create_fold_rows(fold_splits), notes=[_OFFICIAL_SPLITS_NOTE])


def _create_fold_rows(fold_splits: _FoldSplits) -> list[AnnotationRow]:
    fold_count = max((fold for splits_by_fold in fold_splits.values() for fold in splits_by_fold), default=0)
    rows = []
    for (path, label), splits_by_fold in fold_splits.items():
        splits = tuple(splits_by_fold.get(fold, "unused") for fold in range(1, fold_count + 1))
        rows.append(AnnotationRow(path, (label,), splits))
    return rows


def is_kinetics_table(file: LabelFile) -> bool:
    """Return whether `file` has the columns `youtube_id` and `time_start`."""
    preview = file.preview[:2000].lower()
    return "youtube_id" in preview and "time_start" in preview


def read_kinetics(files: Sequence[LabelFile], index: DirectoryIndex) -> Annotations:
    """Return the clips in `files`.

    A clip's file is either `<id>_000017_000027.mp4`, or `<id>.mp4`, which may be trimmed or be the whole video.
    """
    rows = []
    for file in files:
        for table_row in read_table(file, "youtube_id").rows:
            name = table_row.cells["youtube_id"]
            label = table_row.cells.get("label")
            span = parse_row_span(file, table_row)
            splits = parse_row_splits(file, table_row)
            if span:
                trimmed_name = f"{name}_{span.start_seconds:06.0f}_{span.end_seconds:06.0f}"
                if index.find_entry(trimmed_name):
                    name = trimmed_name
                    span = None
            rows.append(AnnotationRow(name, (label,) if label else (), splits, span))

    row_counts = Counter(row.name for row in rows)
    for row_index, row in enumerate(rows):
        if row.span and row_counts[row.name] == 1:  # a file with two spans cannot have been trimmed to either
            rows[row_index] = replace(row, span=replace(row.span, ignore_if_trimmed=True))
    class_files = files[0].find_siblings(r".*label_map.*\.txt")
    return Annotations(rows, classes=read_class_list(class_files[0]) if class_files else [])


def is_something_something_file(file: LabelFile) -> bool:
    """Return whether `file` is a JSON list of objects with an "id", and is named after a split."""
    if not file.lowercase_name.endswith(".json") or not file.splits:
        return False
    return re.match(r'\s*\[\s*\{[^}]*"id"', file.preview) is not None


def read_something_something(files: Sequence[LabelFile], index: DirectoryIndex) -> Annotations:
    """Return the videos in `files`. A video's class is its template without the square brackets."""
    rows = []
    for file in files:
        with _open_something_something_json(file) as items:
            for item in items:
                labels = (re.sub(r"[\[\]]", "", item["template"]),) if "template" in item else ()
                rows.append(AnnotationRow(str(item["id"]), labels, file.splits))
    classes = []
    if class_files := files[0].find_siblings(r".*labels\.json"):
        with _open_something_something_json(class_files[0]) as class_indices:
            classes = [name for name, _ in sorted(class_indices.items(), key=lambda item: int(item[1]))]
    return Annotations(rows, classes)


@contextmanager
def _open_something_something_json(file: LabelFile) -> Iterator[Any]:
    """Yield the parsed file, and convert the exceptions that an unexpected structure causes to `UserError`."""
    try:
        yield json.loads(file.text)
    except json.JSONDecodeError as error:
        raise file.create_error(error.lineno, f"this is not valid JSON: {error.msg}.") from None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{file.path} is not in the Something-Something format: {error!r}") from error


def is_jester_table(file: LabelFile) -> bool:
    """Return whether `file` is a CSV file without a header whose first line is `number` or `number;label`."""
    return file.lowercase_name.endswith(".csv") and re.fullmatch(r'"?\d+"?([;,][^;,]*)?', file.first_line) is not None


def read_jester(files: Sequence[LabelFile], index: DirectoryIndex) -> Annotations:
    """Return the videos in `files`, with the class order of the `*labels.csv` next to them."""
    rows = []
    for file in files:
        for line_number, line in file.iter_lines():
            cells = [cell.strip(' "') for cell in re.split("[;,]", line)]
            if not any(cells):
                continue
            if not cells[0].isdecimal() or any(cells[2:]):
                raise file.create_error(line_number, f"expected `number;label`, got “{line}”.")
            labels = tuple(cell for cell in cells[1:] if cell)
            rows.append(AnnotationRow(cells[0], labels, file.splits))
    class_files = [file for file in files[0].find_siblings(r".*labels\.csv") if not is_jester_table(file)]
    return Annotations(rows, classes=read_class_list(class_files[0]) if class_files else [])


@dataclass(frozen=True)
class _ListLine:
    name: str
    numbers: list[int]
    entry: DirectoryEntry | None
    splits: tuple[str, ...]


def is_list_file(file: LabelFile) -> bool:
    """Return whether `file` is a text file whose first line ends with a number."""
    has_list_extension = file.lowercase_name.endswith((".txt", ".list", ".lst"))
    return has_list_extension and re.fullmatch(r".*\S\s+\d+\s*", file.first_line) is not None


def read_list_files(files: Sequence[LabelFile], index: DirectoryIndex) -> Annotations:
    """Return the lines of `files`, with class indices as labels. `index` resolves the video names."""
    lines = [_parse_line(file, line_number, text, index) for file in files for line_number, text in file.iter_lines()]
    # For video files, only the values distinguish a frame count and a label from two labels.
    all_have_frame_counts = all(
        len(line.numbers) == 2 and line.numbers[0] >= _MIN_PLAUSIBLE_FRAME_COUNT for line in lines
    )

    rows = []
    miscounted_names = []
    for line in lines:
        is_image_sequence = line.entry.is_image_sequence if line.entry else not index.videos
        class_indices = line.numbers
        if len(line.numbers) > 1 and (all_have_frame_counts or is_image_sequence):
            frame_count, *class_indices = line.numbers
            # The count may be that of the flow fields, which is one less.
            if line.entry and is_image_sequence and line.entry.image_count not in (frame_count, frame_count + 1):
                miscounted_names.append(line.name)
        rows.append(AnnotationRow(line.name, tuple(map(str, class_indices)), line.splits))

    max_class_index = max((int(label) for row in rows for label in row.labels), default=-1)
    require(
        max_class_index < _MAX_CLASS_COUNT,
        f"{files[0].path} has the class index {max_class_index}, but the limit is {_MAX_CLASS_COUNT:,} classes. "
        "Check whether that number is a frame count.",
    )
    notes = []
    if all_have_frame_counts and index.videos:
        notes.append("The first number on each line was read as a frame count.")
    if miscounted_names:
        notes.append(
            f"The listed frame count differs from the number of images for {format_truncated_list(miscounted_names)}. "
            "All images are used."
        )
    classes = [str(class_index) for class_index in range(max_class_index + 1)]
    return infer_splits_from_directories(Annotations(rows, classes, notes), index, ignore_extension=True)


def _parse_line(file: LabelFile, line_number: int, text: str, index: DirectoryIndex) -> _ListLine:
    """Split a line after the shortest path that exists, because a path such as `take 2` can end with a number."""
    words = text.split()
    max_number_count = len(list(takewhile(str.isdecimal, reversed(words[1:]))))
    if max_number_count == 0:
        raise file.create_error(line_number, f"expected a path followed by numbers, got “{text}”.")

    def split_line(number_count: int) -> _ListLine:
        name = text.rsplit(None, number_count)[0]
        numbers = [int(word) for word in words[-number_count:]]
        return _ListLine(name, numbers, index.find_entry(name, ignore_extension=True), file.splits)

    candidates = (split_line(number_count) for number_count in range(max_number_count, 0, -1))
    return next((line for line in candidates if line.entry), None) or split_line(max_number_count)
