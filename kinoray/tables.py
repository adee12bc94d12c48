"""Streaming writers for CSV and Parquet result files."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa

from kinoray.storage import StoragePath

PARQUET_ROW_GROUP_SIZE = 1024

_CSV_HEADER_BYTES = 200
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")

type RowWriter = Callable[[Iterable[object]], None]


def is_csv(path: StoragePath) -> bool:
    """Return whether `path` has the extension `.csv`, in any letter case."""
    return path.name.lower().endswith(".csv")


def has_header(path: StoragePath, *prefixes: str) -> bool:
    """Return whether the header of the CSV or Parquet file `path` starts with one of `prefixes`.

    A prefix is a comma-separated list of column names, such as "video,label".
    """
    from pyarrow import parquet

    with path.open_random_access() as file:
        try:
            if is_csv(path):
                header = file.read(_CSV_HEADER_BYTES).decode("latin-1")
            else:
                header = ",".join(parquet.read_schema(file).names)
        except pa.ArrowInvalid:
            return False
    return header.startswith(prefixes)


def write_csv(path: StoragePath, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Atomically write `header` and `rows` to the CSV file `path`."""
    with open_csv_writer(path, header) as write_row:
        for row in rows:
            write_row(row)


@contextmanager
def open_csv_writer(path: StoragePath, header: Sequence[str]) -> Iterator[RowWriter]:
    """Yield a function that appends a row under `header`. The CSV file appears at `path` when the block succeeds."""
    with (
        path.write_atomically() as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        writer = csv.writer(file)

        def write_row(row: Iterable[object]) -> None:
            writer.writerow(map(_escape_formula, row))

        write_row(header)
        yield write_row


@contextmanager
def open_parquet_writer(path: StoragePath, schema: pa.Schema) -> Iterator[RowWriter]:
    """Yield a function that appends a row of `schema`. The Parquet file appears at `path` when the block succeeds."""
    from pyarrow import parquet

    with path.write_atomically() as temporary_path, parquet.ParquetWriter(temporary_path, schema) as writer:
        buffered_rows: list[list[object]] = []

        def flush_rows() -> None:
            if buffered_rows:
                columns = [list(column) for column in zip(*buffered_rows, strict=True)]
                writer.write_table(pa.table(columns, schema=schema))
                buffered_rows.clear()

        def write_row(row: Iterable[object]) -> None:
            buffered_rows.append([_escape_invalid_utf8(cell) for cell in row])
            if len(buffered_rows) == PARQUET_ROW_GROUP_SIZE:
                flush_rows()

        yield write_row
        flush_rows()


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES):
        return f"'{cell}"
    return cell


def _escape_invalid_utf8(cell: object) -> object:
    """Escape the surrogates in a string: Parquet requires valid UTF-8, but file names may contain any bytes."""
    if isinstance(cell, str):
        return cell.encode(errors="backslashreplace").decode()
    return cell
