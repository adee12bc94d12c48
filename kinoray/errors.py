"""The exception for errors that a user can fix, and helpers that format its messages."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from itertools import islice


class UserError(Exception):
    """An error in a command or its input. The message states the cause and the fix."""


def require(condition: object, message: str) -> None:
    """Raise `UserError(message)` if `condition` is false."""
    if not condition:
        raise UserError(message)


def check_format_version(version: object, max_version: int, source: object) -> None:
    """Raise `UserError` unless `version`, read from `source`, is an integer from 1 to `max_version`."""
    require(
        isinstance(version, int) and 1 <= version <= max_version,
        f"{source} has format version {version}, but this kinoray supports versions up to {max_version}. "
        "Upgrade kinoray.",
    )


def format_option_name(field_name: str) -> str:
    """Return the command-line option for the config field `field_name`: `--batch-size` for `batch_size`."""
    return "--" + field_name.replace("_", "-")


def pluralize(count: int, noun: str) -> str:
    """Return `count` followed by the singular or plural of `noun`, as in "1 video" and "1,200 classes"."""
    if count == 1:
        return f"1 {noun}"
    suffix = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{suffix}"


def format_truncated_list(items: Collection[object], limit: int = 3) -> str:
    """Return the first `limit` of `items` and the number of the others, as in "a, b, c and 7 more"."""
    text = ", ".join(str(item) for item in islice(items, limit))
    if len(items) <= limit:
        return text
    return f"{text} and {len(items) - limit:,} more"


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return " Did you mean X?" for the closest of `valid_names` to `name`, or "" if none is similar."""
    matches = difflib.get_close_matches(name, list(valid_names), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def format_changed_options(previous: Mapping[str, object], current: Mapping[str, object]) -> str:
    """Describe the options whose value in `current` differs from `previous`, or return "" if none does."""
    return "; ".join(
        f"{format_option_name(name)} was {previous.get(name)}, now {value}"
        for name, value in current.items()
        if previous.get(name) != value
    )
