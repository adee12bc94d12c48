import pytest

from kinoray.errors import (
    UserError,
    check_format_version,
    format_changed_options,
    format_suggestion,
    format_truncated_list,
    pluralize,
)


@pytest.mark.parametrize("version", [0, 3, "1", None])
def test_unsupported_format_version_is_rejected(version):
    with pytest.raises(UserError, match=f"manifest.json has format version {version}.* up to 2"):
        check_format_version(version, 2, "manifest.json")


@pytest.mark.parametrize(
    ("count", "noun", "expected"), [(0, "video", "0 videos"), (1, "class", "1 class"), (1200, "class", "1,200 classes")]
)
def test_pluralize(count, noun, expected):
    assert pluralize(count, noun) == expected


@pytest.mark.parametrize(("items", "expected"), [("abc", "a, b, c"), ("abcde", "a, b, c and 2 more")])
def test_list_is_truncated_after_the_limit(items, expected):
    assert format_truncated_list(items) == expected


@pytest.mark.parametrize(("name", "expected"), [("trian", " Did you mean train?"), ("xyz", "")])
def test_only_a_similar_name_is_suggested(name, expected):
    assert format_suggestion(name, ["train", "predict"]) == expected


def test_only_changed_options_are_listed():
    message = format_changed_options({"batch_size": 8, "lr": 0.1}, {"batch_size": 4, "lr": 0.1})
    assert message == "--batch-size was 8, now 4"
