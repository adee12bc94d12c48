"""Reads an eye tracker's table, which has one row per fixation and viewer."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kinoray.annotations.delimited_table import (
    LABEL_TABLE_ALIASES,
    ColumnAliases,
    NumberParser,
    Table,
    find_table_header,
    get_column_role,
    normalize_column_name,
    read_table,
)
from kinoray.annotations.directory_index import DirectoryIndex
from kinoray.annotations.gaze import FixationTable
from kinoray.annotations.label_file import AnnotationRow, Annotations, LabelFile
from kinoray.annotations.label_table import parse_row_splits
from kinoray.annotations.split_directories import infer_splits_from_directories
from kinoray.errors import format_truncated_list, pluralize, require

_MAX_MEDIAN_FIXATION_SECONDS = 10  # a typical fixation lasts about 0.3 seconds

_MILLISECOND_UNITS = ("ms", "msec", "milliseconds")
_TIME_UNITS = ("s", "sec", "secs", "seconds", *_MILLISECOND_UNITS)
_POSITION_UNITS = ("px", "pixels")


def _add_unit_suffixes(names: Sequence[str], units: Sequence[str]) -> set[str]:
    return {name + unit for name in names for unit in ("", *units)}


_COLUMN_ALIASES: ColumnAliases = {
    "path": (*LABEL_TABLE_ALIASES["path"], "stimulus", "media"),
    "split": LABEL_TABLE_ALIASES["split"],
    "start": _add_unit_suffixes(["start", "starttime", "begin", "onset", "fixationstart"], _TIME_UNITS),
    "duration": _add_unit_suffixes(["duration", "dur", "fixationduration"], _TIME_UNITS),
    "end": _add_unit_suffixes(["end", "endtime", "stop", "offset", "fixationend"], _TIME_UNITS),
    "x": _add_unit_suffixes(["x", "fixationx", "fixationpointx", "gazex", "positionx", "posx"], _POSITION_UNITS),
    "y": _add_unit_suffixes(["y", "fixationy", "fixationpointy", "gazey", "positiony", "posy"], _POSITION_UNITS),
}


def is_fixation_table(file: LabelFile) -> bool:
    """Return whether the header of `file` has the time and position columns of an eye tracker's table."""
    header = find_table_header(file.preview, "path", _COLUMN_ALIASES)
    if header is None:
        return False
    roles = {get_column_role(name, _COLUMN_ALIASES) for name in header.column_names}
    # In a table with labels, x and y are usually the position of a bounding box.
    has_labels = any(normalize_column_name(name) in ("label", "labels", "class") for name in header.column_names)
    return len({"start", "x", "y"} & roles) > 1 and ("duration" in roles or not has_labels)


def read_fixation_tables(files: Sequence[LabelFile], index: DirectoryIndex) -> Annotations:
    """Return one row per video in the tables `files`, with all of its fixations. `index` resolves the video names."""
    fixations_by_video: dict[str, list[tuple[float, ...]]] = defaultdict(list)
    splits_by_video: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    notes = []
    has_split_column = False
    for file in files:
        table = read_table(file, "path", _COLUMN_ALIASES)
        has_split_column |= "split" in table.column_indices
        values = _parse_fixations(file, table)
        is_complete = np.isfinite(values).all(axis=1)
        entries_by_name = {name: index.find_entry(name) for name in {row.cells["path"] for row in table.rows}}
        for row_index, row in enumerate(table.rows):
            entry = entries_by_name[row.cells["path"]]
            video_name = entry.path if entry else row.cells["path"]
            splits_by_video[video_name].add(parse_row_splits(file, row))
            if is_complete[row_index]:
                fixations_by_video[video_name].append(tuple(values[row_index]))
        if incomplete_count := int(np.isnan(values).any(axis=1).sum()):
            notes.append(f"Skipped {pluralize(incomplete_count, 'row')} of {file.path} without a time or position.")

    conflicting_names = [name for name, splits in splits_by_video.items() if len(splits) > 1]
    require(
        not conflicting_names,
        "All fixations of a video must be in one split, but these videos have several: "
        f"{format_truncated_list(conflicting_names)}.",
    )
    rows = []
    for video_name, (splits,) in splits_by_video.items():
        fixations = sorted(fixations_by_video[video_name])  # so that the fingerprint does not depend on the row order
        gaze = FixationTable(np.array(fixations)) if fixations else None
        rows.append(AnnotationRow(video_name, splits=splits, gaze=gaze))
    annotations = Annotations(rows, notes=notes)
    return annotations if has_split_column else infer_splits_from_directories(annotations, index)


def _parse_fixations(file: LabelFile, table: Table) -> NDArray[np.float64]:
    """Return the start and end in seconds, x and y of each row. A missing value is NaN."""
    has_end_times = "end" in table.column_indices and "duration" not in table.column_indices
    roles = ("start", "end" if has_end_times else "duration", "x", "y")
    missing_roles = [f"`{role}`" for role in roles if role not in table.column_indices]
    if missing_roles:
        raise file.create_error(
            table.header.line_number,
            f"there is no {' or '.join(missing_roles)} column. Use a header such as `video,start_s,duration_s,x,y`.",
        )

    parser = NumberParser(file, (row.cells[role] for row in table.rows for role in roles))
    numbers = [[parser.parse(row.line_number, role, row.cells[role]) for role in roles] for row in table.rows]
    values = np.array(numbers).reshape(-1, len(roles))
    for value_index, role in enumerate(roles[:2]):
        column_name = table.header.column_names[table.column_indices[role][0]]
        if normalize_column_name(column_name).endswith(_MILLISECOND_UNITS):
            values[:, value_index] /= 1000
    if not has_end_times:
        values[:, 1] += values[:, 0]

    _check_units(file, table.header.line_number, values[np.isfinite(values).all(axis=1)])
    reversed_indices = np.flatnonzero(values[:, 1] < values[:, 0])
    if len(reversed_indices):
        raise file.create_error(table.rows[reversed_indices[0]].line_number, "the fixation ends before it starts.")
    return values


def _check_units(file: LabelFile, header_line_number: int, values: NDArray[np.float64]) -> None:
    """Reject times that are evidently not in seconds, and positions that are evidently not in pixels."""
    require(len(values), f"{file.path} contains no fixations.")
    median_seconds = np.median(values[:, 1] - values[:, 0])
    if median_seconds > _MAX_MEDIAN_FIXATION_SECONDS:
        raise file.create_error(
            header_line_number,
            f"the median fixation would last {median_seconds:,.0f} seconds. "
            "If the times are in milliseconds, name their columns `start_ms` and `duration_ms`.",
        )
    if np.median(np.abs(values[:, 2:]).max(axis=1)) <= 1:
        raise file.create_error(header_line_number, "x and y are between 0 and 1. Give them in the video's pixels.")
