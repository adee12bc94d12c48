import pytest

from kinoray.pipelines.groups import normalize_group_value, parse_recording_id


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("Diving/v_Diving_g02_c01.avi", "v_diving_g02"),
        ("frames/v_Diving_g02_c07", "v_diving_g02"),
        ("wave/RATRACE_wave_f_nm_np1_fr_goo_37.avi", "ratrace"),
        ("run/RATRACE_run_u_cm_np2_le_med_3.avi", "ratrace"),
        ("Long_Hair_II_brush_hair_u_nm_np2_le_med_2.avi", "long_hair_ii"),
        ("R6llTwEh07w_000017_000027.mp4", "R6llTwEh07w"),
        ("abcdefghijk_000017_000027.mp4", "abcdefghijk"),
        ("-0_x9Qk2LmA_30.0_40.5.mkv", "-0_x9Qk2LmA"),
        ("SOX5yA1l24A_000030.mp4", "SOX5yA1l24A"),
        ("JumpingJack_1_2.mp4", None),
        ("walking_cam_01_02.mp4", None),
        ("subject1_Fall_01.mp4", None),
        ("VID_2024_01_15_120000.mp4", None),
    ],
)
def test_recording_id_is_read_from_well_known_names(path, expected):
    assert parse_recording_id(path) == expected


@pytest.mark.parametrize(
    ("first", "second"),
    [("Bob", "bob\u200b"), ("Subject 1", "subject1"), ("José\u00a0M", "Jose\u0301  m"), ("3", "3.0"), ("Bob", "Bob.")],
)
def test_spellings_of_group_value_are_equal(first, second):
    assert normalize_group_value(first) == normalize_group_value(second)


def test_different_numbers_are_different_group_values():
    assert len({normalize_group_value(value) for value in ["1", "10", "1.10", "1.1"]}) == 4
