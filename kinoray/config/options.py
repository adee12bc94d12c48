"""Declaring a command's options as dataclass fields.

One declaration gives an option its flag, its YAML key, its range check, its `--help` entry and its row in the
CLI reference.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import Any

from kinoray.errors import format_option_name, require

REQUIRED: Any = MISSING  # the default of an option that the user must give
DEFAULT_UPPER_BOUND = 2**63  # torch and NumPy take no larger integer; `le=math.inf` lifts the bound


@dataclass(frozen=True, kw_only=True)
class OptionInfo:
    """What `option` records about a field. Its docstring describes the attributes."""

    help: str
    group: str = "Options"
    ge: float | None = None
    gt: float | None = None
    le: float | None = None
    lt: float | None = None
    positional: bool = False
    aliases: Sequence[str] = ()
    metavar: str | None = None
    default_hint: str | None = None
    is_hyperparameter: bool = True

    def format_range(self) -> str:
        """Return the bounds as text, such as "at least 0 and less than 1"; empty if there are none."""
        bounds = {"at least": self.ge, "greater than": self.gt, "at most": self.le, "less than": self.lt}
        return " and ".join(
            f"{relation} {bound}" for relation, bound in bounds.items() if bound not in (None, math.inf)
        )

    def is_in_range(self, value: float) -> bool:
        """Return whether `value` satisfies every bound. NaN satisfies none."""
        bounds = {operator.ge: self.ge, operator.gt: self.gt, operator.le: self.le, operator.lt: self.lt}
        return all(compare(value, bound) for compare, bound in bounds.items() if bound is not None)


def option(
    default: Any,
    help: str,
    *,
    group: str = "Options",
    ge: float | None = None,
    gt: float | None = None,
    le: float | None = None,
    lt: float | None = None,
    positional: bool = False,
    aliases: Sequence[str] = (),
    metavar: str | None = None,
    default_hint: str | None = None,
    is_hyperparameter: bool = True,
) -> Any:
    """Declare a dataclass field as a command-line option.

    Args:
        default: The default value, or `REQUIRED`.
        help: The description in `--help` and in the CLI reference.
        group: The heading that the option is listed under.
        ge, gt, le, lt: Bounds on the value, or on each item of a tuple. None is always accepted.
        positional: Whether the option is a positional argument instead of a flag.
        aliases: Other flags for the same option, such as `--wd`.
        metavar: The placeholder for the value in `--help`. By default it comes from the type.
        default_hint: Shown instead of `default`, where None stands for a computed value.
        is_hyperparameter: For training options, whether the value affects what is learned. A resumed run may
            change only those that do not.

    Returns:
        The dataclass field.
    """
    info = OptionInfo(
        help=help,
        group=group,
        ge=ge,
        gt=gt,
        le=le,
        lt=lt,
        positional=positional,
        aliases=aliases,
        metavar=metavar,
        default_hint=default_hint,
        is_hyperparameter=is_hyperparameter,
    )
    return field(default=default, metadata={"option": info})


def get_options(config: Any) -> dict[str, OptionInfo]:
    """Return the options of a config class or instance by field name, in declaration order."""
    return {item.name: item.metadata["option"] for item in fields(config) if "option" in item.metadata}


def validate_options(config: Any) -> None:
    """Raise `UserError` if an option of `config` is outside its declared bounds."""
    for name, info in get_options(config).items():
        value = getattr(config, name)
        if value is None or not info.format_range():
            continue
        flag = format_option_name(name)
        for item in value if isinstance(value, tuple | list) else [value]:
            require(info.is_in_range(item), f"{flag} must be {info.format_range()}, not {item}.")
            if info.le is None and info.lt is None:
                require(item < DEFAULT_UPPER_BOUND, f"{flag} must be less than 2**63, not {item}.")


def reject_options(config: Any, names: Iterable[str], applies_to: str) -> None:
    """Raise `UserError` if `config` changes an option that would be ignored.

    Args:
        config: A config instance.
        names: The fields that must have their default values.
        applies_to: What those options are for, such as "saliency models".
    """
    for name in names:
        is_default = getattr(config, name) == getattr(type(config), name)
        require(is_default, f"{format_option_name(name)} applies only to {applies_to}.")


@dataclass(frozen=True, kw_only=True)
class CommandConfig:
    """The base of every command's options. A subclass's docstring is the command's description in `--help`."""

    def validate(self) -> None:
        """Raise `UserError` if an option is invalid. Subclasses add the checks that involve several options."""
        validate_options(self)
