"""Reading delimited text tables: the header, the column roles, the rows, and numbers with decimal points or commas."""

import csv
import io
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from kinoray.annotations.label_file import LabelFile
from kinoray.errors import UserError, require

# Maps each role to the column names that it accepts, in the form that `normalize_column_name` returns.
ColumnAliases = Mapping[str, Collection[str]]

# fmt: off
LABEL_TABLE_ALIASES: ColumnAliases = {
    "path": (
        "path", "filepath", "videopath", "file", "filename", "videofile", "videofilename", "video", "videoname",
        "videoid", "clip",
    ),
    "label": ("label", "labels", "class", "classes", "classname", "category", "action"),
    "split": ("split", "subset", "set", "partition"),
    "start": (
        "start", "starts", "startsec", "startseconds", "starttime", "starttimes", "starttimesec", "timestart", "begin",
    ),
    "end": ("end", "ends", "endsec", "endseconds", "endtime", "endtimes", "endtimesec", "timeend", "stop", "finish"),
    "group": (
        "group", "groupid", "recording", "recordingid", "person", "personid", "subject", "subjectid", "participant",
        "participantid",
    ),
    "youtube_id": ("youtubeid",),
}
# fmt: on

_DELIMITERS = (",", ";", "\t", "|")
_HEADER_SEARCH_ROWS = 20
_HEADER_SEARCH_CHARACTERS = 2**16

_UNSIGNED_NUMBER = r"(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d\d?)?"
_NUMBER_PATTERN = re.compile(rf"[-+]?{_UNSIGNED_NUMBER}")
_TIME_PATTERN = re.compile(rf"(\d+:){{0,2}}{_UNSIGNED_NUMBER}")
# The comma in 1,234 may be a thousands separator. The comma in 0,467 or 243,5 cannot be one.
_AMBIGUOUS_COMMA_PATTERN = re.compile(r"[1-9]\d{0,2},\d{3}")
_DECIMAL_COMMA_PATTERN = re.compile(r"-?(0,\d+|\d+,(\d{1,2}|\d{4,}))")
_MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan", "null", "-", ".")


@dataclass(frozen=True)
class TableHeader:
    """A table's header row. `line_number` counts from 1, and `column_names` are as written."""

    line_number: int
    delimiter: str
    column_names: list[str]


@dataclass(frozen=True, slots=True)
class TableRow:
    """A data row. `cells` has a key for each role in the table, and joins the cells of several columns with `|`."""

    line_number: int
    cells: dict[str, str]


@dataclass(frozen=True)
class Table:
    """A parsed table. `column_indices` has the columns of each role that occurs. Only "label" can have several."""

    header: TableHeader
    column_indices: dict[str, list[int]]
    rows: list[TableRow]


def normalize_column_name(column_name: str) -> str:
    """Return the letters of `column_name` in lowercase: `Start (s)` becomes `starts`, and `Label 2` `label`."""
    return re.sub(r"[\W\d_]", "", column_name.lower())


def get_column_role(column_name: str, aliases: ColumnAliases = LABEL_TABLE_ALIASES) -> str | None:
    """Return the role in `aliases` that accepts `column_name`, or None if there is none."""
    normalized_name = normalize_column_name(column_name)
    return next((role for role, names in aliases.items() if normalized_name in names), None)


def find_table_header(text: str, key_role: str, aliases: ColumnAliases = LABEL_TABLE_ALIASES) -> TableHeader | None:
    """Detect the header row and the delimiter, skipping any title rows.

    Args:
        text: The start of the table.
        key_role: The role that the header must have.
        aliases: The column names of each role.

    Returns:
        Among the first rows that have `key_role`, the one with the most roles. None if there is no such row.
    """
    best_header = None
    best_role_count = 0
    for delimiter in _DELIMITERS:
        reader = _create_csv_reader(text.replace("\0", "?"), delimiter)
        for cells in islice(reader, _HEADER_SEARCH_ROWS):
            roles = {get_column_role(cell, aliases) for cell in cells} - {None}
            if key_role in roles and len(roles) > best_role_count:
                best_header = TableHeader(reader.line_num, delimiter, [cell.strip() for cell in cells])
                best_role_count = len(roles)
    return best_header


def read_table_header(file: LabelFile, key_role: str, aliases: ColumnAliases = LABEL_TABLE_ALIASES) -> TableHeader:
    """Return the header of `file` as `find_table_header` does, but raise `UserError` if there is none."""
    require(file.text.strip(), f"{file.path} is empty.")
    header = find_table_header(file.text[:_HEADER_SEARCH_CHARACTERS], key_role, aliases)
    if header is None:
        raise UserError(
            f"{file.path} has no header with a `{key_role}` column. The first row must be `path,label`, optionally "
            "with the columns split, start, end and group. For gaze, it must be `video,start_s,duration_s,x,y`."
        )
    # The search may have truncated a long header, such as one with a column for each of thousands of classes.
    rows = _read_cells(file, header.delimiter)
    column_names = next(cells for line_number, cells in rows if line_number >= header.line_number)
    return replace(header, column_names=column_names)


def read_table_rows(file: LabelFile, header: TableHeader) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and stripped cells of each row of `file` after `header`, with one cell per column.

    Blank rows and repeated headers are skipped.

    Raises:
        UserError: If a row has too many cells or invalid quoting.
    """
    column_count = len(header.column_names)
    for line_number, cells in _read_cells(file, header.delimiter):
        if line_number <= header.line_number or not any(cells) or cells == header.column_names:
            continue
        if any(cells[column_count:]):
            raise file.create_error(
                line_number,
                f"the row has more cells than the header. Quote any cell that contains `{header.delimiter}`.",
            )
        yield line_number, cells + [""] * (column_count - len(cells))


def read_table(file: LabelFile, key_role: str, aliases: ColumnAliases = LABEL_TABLE_ALIASES) -> Table:
    """Read a table's cells by role.

    Args:
        file: The table.
        key_role: The role of the column that identifies the video. None of its cells may be empty.
        aliases: The column names of each role.

    Raises:
        UserError: If the table is malformed, or if it is unclear which column has a role.
    """
    header = read_table_header(file, key_role, aliases)
    column_indices = _assign_column_roles(file, header, aliases)
    rows = []
    for line_number, cells in read_table_rows(file, header):
        cells_by_role = {
            role: "|".join(cells[index] for index in indices if cells[index])
            for role, indices in column_indices.items()
        }
        if not cells_by_role[key_role]:
            raise file.create_error(line_number, f"the {key_role} is empty.")
        rows.append(TableRow(line_number, cells_by_role))
    return Table(header, column_indices, rows)


def _read_cells(file: LabelFile, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and stripped cells of every row of `file`. Invalid quoting raises `UserError`."""
    reader = _create_csv_reader(file.text, delimiter, strict=True)
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise file.create_error(reader.line_num, f"{error}.") from None


def _assign_column_roles(file: LabelFile, header: TableHeader, aliases: ColumnAliases) -> dict[str, list[int]]:
    """Return the column indices of each role. A column named after the role takes precedence over its aliases."""
    normalized_names = [normalize_column_name(name) for name in header.column_names]
    roles = [get_column_role(name, aliases) for name in header.column_names]
    column_indices = {}
    for role in aliases:
        indices = [index for index, column_role in enumerate(roles) if column_role == role]
        indices = [index for index in indices if normalized_names[index] == role] or indices
        are_numbered_labels = role == "label" and len({normalized_names[index] for index in indices}) == 1
        if len(indices) > 1 and not are_numbered_labels:
            candidates = " and ".join(f"“{header.column_names[index]}”" for index in indices)
            raise file.create_error(
                header.line_number, f"{candidates} could each be the {role} column. Name exactly one of them `{role}`."
            )
        if indices:
            column_indices[role] = indices
    return column_indices


def _create_csv_reader(text: str, delimiter: str, strict: bool = False) -> Any:
    return csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict)


class NumberParser:
    """Parses the numeric cells of one table. It accepts commas only if some cell clearly has a decimal comma.

    Args:
        file: The table, for error messages.
        cell_texts: All of its numeric cells.
    """

    def __init__(self, file: LabelFile, cell_texts: Iterable[str]) -> None:
        self._file = file
        self._has_decimal_commas = any(_DECIMAL_COMMA_PATTERN.fullmatch(text) for text in cell_texts)

    def parse(self, line_number: int, description: str, text: str) -> float:
        """Return the value of the cell `text`, or NaN if it is empty or marked as missing.

        Raises:
            UserError: If `text` is not a number or is ambiguous. The message includes `line_number` and the cell's
                `description`, such as "start".
        """
        if text.lower() in _MISSING_VALUES:
            return math.nan
        if not _NUMBER_PATTERN.fullmatch(text):
            raise self._file.create_error(line_number, f"the {description} is “{text}”, which is not a number.")
        if "," in text and not self._has_decimal_commas:
            raise self._file.create_error(line_number, f"the {description} {_describe_ambiguity(text)}")
        return _parse_decimal(text)


def parse_seconds(text: str) -> float:
    """Return the seconds in `text`, which has the form `75.5`, `1:15.5` or `0:01:15.5`.

    Raises:
        ValueError: If `text` is not a time or is ambiguous. The message is for the user.
    """
    if _AMBIGUOUS_COMMA_PATTERN.fullmatch(text):
        raise ValueError(f"the time {_describe_ambiguity(text)}")
    if not _TIME_PATTERN.fullmatch(text):
        raise ValueError(f"“{text}” is not a time. Use seconds, as in 75.5, or minutes and seconds, as in 1:15.5.")
    return sum(_parse_decimal(part) * 60**power for power, part in enumerate(reversed(text.split(":"))))


def _parse_decimal(text: str) -> float:
    return float(text.replace(",", "."))


def _describe_ambiguity(text: str) -> str:
    return f"{text} is ambiguous. Write {text.replace(',', '.')} or {text.replace(',', '')}."
