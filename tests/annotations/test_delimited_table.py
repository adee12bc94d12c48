from kinoray.annotations.delimited_table import read_table_header
from kinoray.annotations.label_file import LabelFile
from kinoray.storage import StoragePath


def test_header_with_thousands_of_columns_is_read_whole(tmp_path):
    column_names = ["video", *(f"a class with a long name {index}" for index in range(5000))]
    path = tmp_path / "scores.csv"
    path.write_text(",".join(column_names) + "\n")
    assert read_table_header(LabelFile(StoragePath.parse(str(path))), "path").column_names == column_names
