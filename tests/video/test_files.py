"""File name helpers and time spans."""

import pytest

from kinoray.video.files import TimeSpan, get_image_kind, sort_naturally


def test_natural_sort_compares_digits_as_numbers_and_ignores_case():
    assert sort_naturally(["10", "b", "2", "a10", "A2"]) == ["2", "10", "A2", "a10", "b"]


@pytest.mark.parametrize(
    ("name", "expected_kind"),
    [
        ("img_00001.JPG", "rgb"),
        ("flow_x_00001.jpg", "flow_x"),
        ("Y_00001.png", "flow_y"),
        ("._img_00001.jpg", None),
        ("a.mp4", None),
    ],
)
def test_image_kind_is_derived_from_the_file_name(name, expected_kind):
    assert get_image_kind(name) == expected_kind


def test_time_span_serializes_to_the_keys_in_existing_cache_keys():
    span = TimeSpan(1.5, 4.0, ignore_if_trimmed=True)
    assert span.to_json() == {"start_seconds": 1.5, "end_seconds": 4.0, "unless_cut": True}
