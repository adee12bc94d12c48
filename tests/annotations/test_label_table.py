"""A user's table of labels."""

import json

import pytest

from kinoray.errors import UserError
from kinoray.video.files import TimeSpan

TABLE_VARIANTS = {
    "plain": "path,label,split\nx/a.mp4,Café,train\ny/a.mp4,run,val\n",
    "excel": "\ufeffPath;LABEL;Split\r\nx\\a.mp4;Café;Training\r\n;;\r\n\r\n.\\y\\a.mp4;run;Valid",
    "title_rows_and_tabs": (
        "My videos,,\nlabel of each path\n\nFile name\tClass\tSet\tNotes\nX/A.MP4\tCafé\ttrain\ny/a\trun\tval\t\t\n"
    ),
    "quoted_with_carriage_returns": (
        'sep=,\n"video", "label", "split"\r"x/a.mp4", " Café ", "train"\r"y/a.mp4", "run", "validation"\r'
    ),
    "absolute_paths_and_repeated_header": (
        ",path,label,split\n0,C:\\data\\{root_name}\\x\\a.mp4,Café,train\n"
        ",path,label,split\n1,{root_path}/y/a.mp4,run,val\n"
    ),
}

SPAN_TABLE = """file;label;Start (s);End (s);person
a.mp4;x|y;1,5;1:02.5;ann
a.mp4;x;7E+01;;ann
b.mp4;"y;z";;;
b.mp4;X;;;
"""


@pytest.fixture
def span_records(source):
    source.add_files("a.mp4", "b.mp4")
    source.write_file("t.csv", SPAN_TABLE)
    return source.list_videos().records


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_formatting_variants_give_the_same_records(source, variant):
    source.add_files("x/a.mp4", "y/a.mp4")
    source.write_file("my.csv", TABLE_VARIANTS[variant].format(root_name=source.path.name, root_path=source.path))
    assert source.list_rows() == [("x/a.mp4", "Café", "train"), ("y/a.mp4", "run", "val")]
    listing = source.list_videos()
    assert listing.description.startswith("a label table")
    assert listing.warnings == []


def test_start_and_end_columns_define_time_spans(span_records):
    assert [record.source.span for record in span_records] == [TimeSpan(1.5, 62.5), TimeSpan(70), None]


def test_time_span_is_part_of_the_id(span_records):
    assert [record.id for record in span_records] == ["a.mp4#t=1.5,62.5", "a.mp4#t=70", "b.mp4"]


def test_labels_are_split_within_a_cell_and_merged_across_rows(span_records):
    assert [record.labels for record in span_records] == [("x", "y"), ("x",), ("y", "z", "x")]


def test_group_column_is_read(span_records):
    assert [record.group_values for record in span_records] == [("ann",), ("ann",), ()]


def test_omitted_start_serializes_as_in_existing_cache_keys(source):
    source.add_files("a.mp4")
    source.write_file("t.csv", "path,label,start,end\na.mp4,x,,2\n")
    (record,) = source.list_videos().records
    assert json.dumps(record.source.span.to_json()) == '{"start_seconds": 0, "end_seconds": 2.0, "unless_cut": false}'


def test_integer_valued_float_label_is_the_integer(source):
    source.add_files("a.mp4", "b.mp4")
    source.write_file("t.csv", "path,label\na.mp4,1.0\nb.mp4,1")
    assert source.list_rows() == [("a.mp4", "1"), ("b.mp4", "1")]


def test_splits_are_taken_from_file_names(source):
    source.add_files("a.mp4", "b.mp4")
    source.write_file("train.csv", "path,label\na.mp4,x")
    source.write_file("val.csv", "path,label\nb.mp4,x")
    assert source.list_rows() == [("a.mp4", "x", "train"), ("b.mp4", "x", "val")]


def test_splits_are_taken_from_directories(source):
    source.add_files("train/a.mp4", "test/b.mp4")
    source.write_file("t.csv", "path,label\ntrain/a.mp4,x\n./test/b.mp4,x\n")
    assert source.list_rows() == [("test/b.mp4", "x", "test"), ("train/a.mp4", "x", "train")]


def test_only_unknown_columns_are_reported_as_ignored(source):
    source.add_files("a.mp4")
    source.write_file("t.csv", "path,label,Subject ID,duration\na.mp4,x,ann,3\n")
    listing = source.list_videos()
    assert listing.records[0].group_values == ("ann",)
    assert listing.notes[0].endswith("t.csv: duration.")


def test_extra_table_next_to_split_tables_is_rejected(source):
    source.add_files("a.mp4")
    for name in ("train.csv", "val.csv", "old.csv"):
        source.write_file(name, "path,label\na.mp4,x")
    with pytest.raises(UserError, match="several label files"):
        source.list_videos()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.mp4,x\n", "no header with a `path` column"),
        ("path,kind\nb.mp4,x\n", "no `label` column"),
        ("path,label\nb.mp4,x,y\n", "line 2: the row has more cells"),
        ('path,label\nb.mp4,"x\nx/a.mp4,y\n', "unexpected end"),
        ("path,label\n,x\n", "line 2: the path is empty"),
        ("path,label,split\nb.mp4,x,trian\n", "line 2: the split is “trian”"),
        ('path,label,start\nb.mp4,x,"1,234"\n', "1,234 is ambiguous. Write 1.234 or 1234"),
        ("path,label,start,end\nb.mp4,x,5,2\n", "not after the start"),
        ("path,label,start\nb.mp4,x,soon\n", "not a time"),
        ('path,label\nb.mp4,"x, y"\nx/a.mp4,x\n', "one label or several"),
        ("file,video,label\nb.mp4,b.mp4,x\n", "could each be the path"),
        ("path,label\na.mp4,x\n", "ambiguous: it matches x/a.mp4, y/a.mp4"),
        ("path,label\nc.mp4,x\nd.mp4,x\nb.mp4,x\n", "2 of 3 listed videos were not found"),
        ("path,label\nb.mp4,x\0\n", "control character"),
        (" \n", "is empty"),
        ("path,label,start_frame,end_frame\nb.mp4,x,1,9\n", "“start_frame” is not supported"),
        ("path,label,start,duration\nb.mp4,x,1,9\n", "“duration” is not supported"),
        ("path,class_0,class_1\nb.mp4,0,1\n", "only 0 and 1"),
        ("path,label\nb.mp4,\"['x', 'y']\"\n", "a Python list"),
        ("path,label\nb.mp4,#N/A\n", "spreadsheet error"),
        ("path,label\n", "lists no videos"),
        ("path,label\nb.mp4,Café\n".encode("cp1252"), "line 2: this is not UTF-8"),
    ],
)
def test_invalid_table_is_rejected_with_the_cause(source, content, message):
    source.add_files("x/a.mp4", "y/a.mp4", "b.mp4")
    source.write_file("t.csv", content)
    with pytest.raises(UserError, match=message):
        source.list_videos(labels="t.csv")
