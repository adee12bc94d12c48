"""An eye tracker's table of fixations."""

import pytest

from kinoray.errors import UserError
from tests.support.media import FIXATION_TABLE_HEADER

HEADER = FIXATION_TABLE_HEADER + "\n"
PLAIN_TABLE = HEADER + "train/a.mp4,1,0,0.467,12.5,8\ntrain/a.mp4,2,1.234,0.25,30,9\nval/b.mp4,1,0.5,0.3,7,7\n"
TABLE_VARIANTS = {
    "plain": PLAIN_TABLE,
    "title_row_and_decimal_commas": (
        "\ufeffStudy 4\r\n\r\nvideo;viewer;start_s;duration_s;x;y\r\n"
        "train/a.mp4;1;0;0,467;12,5;8\r\ntrain/a.mp4;2;1,234;0,25;30;9\r\nval/b.mp4;1;0,5;0,3;7;7\r\n"
    ),
    "milliseconds_and_end_times": (
        "Stimulus\tStart (ms)\tEnd (ms)\tX (px)\tY (px)\n"
        "b\t500\t800\t7\t7\ntrain\\A.MP4\t1234\t1484\t30\t9\na.mp4\t0\t467\t12.5\t8\n"
    ),
    "label_column": PLAIN_TABLE.replace("viewer", "label"),
    "total_row": PLAIN_TABLE + "Total,,,1.017,,\n",
    "missing_positions": PLAIN_TABLE + "val/b.mp4,1,0.9,0.2,NaN,NaN\nval/b.mp4,1,1.2,0.2,,\n",
}


@pytest.fixture
def source(source):
    source.add_files("train/a.mp4", "val/b.mp4")
    return source


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_formatting_variants_give_the_same_fixations(source, variant):
    source.write_file("gaze.csv", TABLE_VARIANTS[variant])
    records = source.list_videos().records
    assert [(record.id, record.splits, record.gaze.rows.round(6).tolist()) for record in records] == [
        ("train/a.mp4", ("train",), [[0, 0.467, 12.5, 8], [1.234, 1.484, 30, 9]]),
        ("val/b.mp4", ("val",), [[0.5, 0.8, 7, 7]]),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("video,start,duration,x,y\na.mp4,0,467,12,8", "milliseconds"),
        (HEADER + "a.mp4,1,0,0.4,0.25,0.5", "between 0 and 1"),
        (HEADER + 'a.mp4,1,"1,234",0.4,25,5', "line 2: the start 1,234 is ambiguous"),
        (HEADER + "a.mp4,1,0,0.4,left,5", "line 2: the x is “left”"),
        (HEADER + "a.mp4,1,0,0.4,5,5\na.mp4,1,3,-0.4,5,5", "line 3: the fixation ends before"),
        ("video,time,x,y\na.mp4,0,12,8", "no `start` or `duration` column"),
        ("video,start,end,x,y,split\na.mp4,0,1,12,8,train\na.mp4,1,2,12,8,val", "in one split"),
        (HEADER, "contains no fixations"),
    ],
)
def test_invalid_table_is_rejected_with_the_cause(source, content, message):
    source.write_file("gaze.csv", content)
    with pytest.raises(UserError, match=message):
        source.list_videos()
