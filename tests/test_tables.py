import os

import pyarrow as pa
import pytest
from pyarrow import parquet

from kinoray.storage import StoragePath
from kinoray.tables import PARQUET_ROW_GROUP_SIZE, has_header, open_parquet_writer, write_csv


def write_parquet(path, video_ids):
    with open_parquet_writer(StoragePath.parse(path), pa.schema([("video", pa.string())])) as write_row:
        for video_id in video_ids:
            write_row([video_id])


def test_csv_escapes_formulas_but_not_negative_numbers(tmp_path):
    write_csv(StoragePath.parse(tmp_path / "table.csv"), ["@label", "score"], [["=1+1", -1]])
    assert (tmp_path / "table.csv").read_text().splitlines() == ["'@label,score", "'=1+1,-1"]


def test_parquet_keeps_all_rows_across_row_groups(tmp_path):
    video_ids = [str(index) for index in range(PARQUET_ROW_GROUP_SIZE + 1)]
    write_parquet(tmp_path / "table.parquet", video_ids)
    assert parquet.read_table(tmp_path / "table.parquet")["video"].to_pylist() == video_ids


def test_parquet_escapes_file_names_that_are_not_utf8(tmp_path):
    write_parquet(tmp_path / "table.parquet", [os.fsdecode(b"caf\xe9.mp4")])
    assert parquet.read_table(tmp_path / "table.parquet")["video"].to_pylist() == [r"caf\udce9.mp4"]


@pytest.mark.parametrize(("prefix", "expected"), [("video", True), ("label", False)])
def test_has_header_reads_parquet_column_names(tmp_path, prefix, expected):
    write_parquet(tmp_path / "table.parquet", ["a.mp4"])
    assert has_header(StoragePath.parse(tmp_path / "table.parquet"), prefix) is expected


def test_invalid_parquet_file_has_no_header(tmp_path):
    (tmp_path / "table.parquet").write_text("video,label")
    assert not has_header(StoragePath.parse(tmp_path / "table.parquet"), "video")
