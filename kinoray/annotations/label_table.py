"""Reads a user's table of videos with their labels, splits, time spans and groups."""

import math
import re
from collections.abc import Sequence

from kinoray.annotations.delimited_table import (
    Table,
    TableRow,
    find_table_header,
    get_column_role,
    normalize_column_name,
    parse_seconds,
    read_table,
)
from kinoray.annotations.directory_index import DirectoryIndex
from kinoray.annotations.label_file import AnnotationRow, Annotations, LabelFile, parse_split_name
from kinoray.annotations.split_directories import infer_splits_from_directories
from kinoray.errors import format_truncated_list
from kinoray.video.files import TimeSpan


def is_label_table(file: LabelFile) -> bool:
    """Return whether `file` has a header with a path column and a label column."""
    header = find_table_header(file.preview, "path")
    return header is not None and any(get_column_role(name) == "label" for name in header.column_names)


def read_label_tables(files: Sequence[LabelFile], index: DirectoryIndex) -> Annotations:
    """Return the rows of the label tables `files`. Without a split column, directories in `index` can give one."""
    rows = []
    notes = []
    has_split_column = False
    for file in files:
        table = read_table(file, "path")
        has_split_column |= "split" in table.column_indices
        _check_label_columns(file, table)
        ignored_names = _list_ignored_columns(table)
        _check_ignored_columns(file, table, ignored_names)
        if ignored_names:
            notes.append(f"Ignored these columns of {file.path}: {format_truncated_list(ignored_names, 10)}.")

        label_cells = {row.cells["label"].casefold() for row in table.rows}
        for row in table.rows:
            annotation = AnnotationRow(
                name=row.cells["path"],
                labels=_parse_labels(file, row, label_cells),
                splits=parse_row_splits(file, row),
                span=parse_row_span(file, row),
                group=row.cells.get("group"),
            )
            rows.append(annotation)
    annotations = Annotations(rows, notes=notes)
    return annotations if has_split_column else infer_splits_from_directories(annotations, index)


def parse_row_splits(file: LabelFile, row: TableRow) -> tuple[str, ...]:
    """Return the split in `row` or, if the table has no split column, the split in the name of `file`."""
    if "split" not in row.cells:
        return file.splits
    split = parse_split_name(row.cells["split"])
    if split is None:
        raise file.create_error(row.line_number, f"the split is “{row.cells['split']}”. It must be train, val or test.")
    return (split,)


def parse_row_span(file: LabelFile, row: TableRow) -> TimeSpan | None:
    """Return the time span in `row` of `file`, or None if it has neither a start nor an end."""
    start_text = row.cells.get("start")
    end_text = row.cells.get("end")
    if not start_text and not end_text:
        return None
    try:
        # The default must stay the integer 0: it is serialized into cache keys, where 0.0 would differ.
        start_seconds = parse_seconds(start_text) if start_text else 0
        end_seconds = parse_seconds(end_text) if end_text else math.inf
    except ValueError as error:
        raise file.create_error(row.line_number, str(error)) from None
    if end_seconds <= start_seconds:
        raise file.create_error(row.line_number, f"the end, {end_text}, is not after the start, {start_text or 0}.")
    return TimeSpan(start_seconds, end_seconds)


def _parse_labels(file: LabelFile, row: TableRow, label_cells: set[str]) -> tuple[str, ...]:
    """Split the label cell at `|` and `;`. `label_cells` has all of the table's label cells, casefolded."""
    cell = row.cells["label"]
    if problem := _find_label_problem(cell, label_cells):
        raise file.create_error(row.line_number, problem)
    labels = (" ".join(label.split()) for label in re.split(r"[|;]", cell))
    return tuple(re.sub(r"^(\d+)\.0+$", r"\1", label) for label in labels if label)  # 3.0 is class 3


def _find_label_problem(cell: str, label_cells: set[str]) -> str | None:
    if re.fullmatch(r"#(N/A|[A-Z/0]+[!?])", cell):
        return f"the label {cell} is a spreadsheet error value."
    if re.fullmatch(r"""\[(['"].*['"]|[\d, ]*)\]""", cell):
        return f"the label {cell} is a Python list. Separate labels with `|`, as in `a|b`."
    if "," in cell and any(part.strip().casefold() in label_cells for part in cell.split(",") if part.strip()):
        return f"“{cell}” could be one label or several. Separate labels with `|`, or remove the comma."
    if re.search(r"[\x00-\x08\x0e-\x1f]", cell):
        return f"the label {cell!r} contains a control character."
    return None


def _check_label_columns(file: LabelFile, table: Table) -> None:
    line_number = table.header.line_number
    if "label" not in table.column_indices:
        raise file.create_error(
            line_number, "there is no `label` column. For videos without labels, use --layout unlabelled."
        )
    has_several_columns = len(table.column_indices["label"]) > 1
    if has_several_columns and all(set(row.cells["label"].split("|")) <= {"0", "1", ""} for row in table.rows):
        raise file.create_error(
            line_number, "the label columns contain only 0 and 1. Put the class names in one column, as in `a|b`."
        )


def _list_ignored_columns(table: Table) -> list[str]:
    used_indices = {index for indices in table.column_indices.values() for index in indices}
    return [name for index, name in enumerate(table.header.column_names) if name and index not in used_indices]


def _check_ignored_columns(file: LabelFile, table: Table, ignored_names: list[str]) -> None:
    """Reject a column that seems to define a time span, because ignoring it would label the whole video."""
    prefixes_by_role = {"start": ["start", "begin"], "end": ["end", "stop", "finish"]}
    if "start" in table.column_indices:
        prefixes_by_role["end"] += ["duration", "length"]
    for role, prefixes in prefixes_by_role.items():
        if role in table.column_indices:
            continue
        for name in ignored_names:
            if normalize_column_name(name).startswith(tuple(prefixes)):
                raise file.create_error(
                    table.header.line_number,
                    f"the column “{name}” is not supported. Give the {role} in seconds, in a column named `{role}`.",
                )
