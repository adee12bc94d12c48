"""Derives the command-line interface of a config class from its fields' types and `option(...)` declarations.

The resulting `CommandSpec` is the source of the parser, of the `--help` text and of the CLI reference.
"""

import inspect
import shutil
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from types import NoneType
from typing import Any, Literal, TypeAliasType, Union, get_args, get_origin, get_type_hints

from kinoray.config.options import REQUIRED, OptionInfo, get_options
from kinoray.config.train import DATA, MODEL, RUN
from kinoray.errors import UserError, format_option_name, require

MIN_HELP_WIDTH = 60
MAX_HELP_WIDTH = 120
DESCRIPTION_COLUMN = 32
POSITIONAL_HEADING = "Arguments"

# Other headings follow in declaration order, which would list a model family's options last.
_LEADING_HEADINGS = (POSITIONAL_HEADING, RUN, MODEL, DATA)
_METAVARS = {int: "N", float: "NUMBER", Path: "PATH"}
_TYPE_DESCRIPTIONS = {int: "an integer", float: "a number"}


@dataclass(frozen=True, kw_only=True)
class OptionSpec:
    """One field of a config class, as a command-line option.

    Attributes:
        name: The field name.
        info: The declaration from `option(...)`.
        default: The default value, or `REQUIRED`.
        value_type: The type of the value or, for a tuple, of its items: bool, int, float, str or Path.
        choices: The valid values, or () if every value of `value_type` is valid.
        tuple_length: The number of items in a tuple, "*" for any number, or None if the value is not a tuple.
        is_nullable: Whether the option accepts `None`.
    """

    name: str
    info: OptionInfo
    default: Any
    value_type: type
    choices: tuple[Any, ...]
    tuple_length: int | Literal["*"] | None
    is_nullable: bool

    @property
    def display_name(self) -> str:
        """The name in messages: the flag, or the placeholder of a positional argument."""
        if self.info.positional:
            return self.info.metavar or self.name.upper()
        return format_option_name(self.name)

    @property
    def is_boolean(self) -> bool:
        """Whether the option is a pair of flags, `--name` and `--no-name`, that take no value."""
        return self.value_type is bool

    def parse_value(self, argument: str | Sequence[str]) -> Any:
        """Convert `argument`, which is a list of strings for a tuple, to the field's type, or raise `UserError`."""
        if self.is_nullable and argument in ("None", ["None"]):
            return None
        if isinstance(argument, str):
            return self._parse_item(argument)
        return tuple(self._parse_item(item) for item in argument)

    def format_usage(self) -> str:
        """Return the flags and the placeholder for the value, such as `--weight-decay, --wd NUMBER`."""
        flags = [self.display_name, *self.info.aliases]
        if self.is_boolean:
            if self.default:
                flags.append(format_option_name(f"no_{self.name}"))
            return ", ".join(flags)

        if self.choices:
            placeholder = "{" + ",".join(map(str, self.choices)) + "}"
        elif self.info.positional:
            placeholder = self.display_name
        else:
            placeholder = self.info.metavar or _METAVARS.get(self.value_type, "TEXT")
        if self.tuple_length == "*":
            placeholder += "..."
        elif self.tuple_length and " " not in placeholder:
            placeholder = " ".join([placeholder] * self.tuple_length)
        return placeholder if self.info.positional else f"{', '.join(flags)} {placeholder}"

    def format_default(self) -> str:
        """Return the default value as text, or "" if it needs no mention: None, off, empty or required."""
        if self.default is None:
            return self.info.default_hint or ""
        if self.default is REQUIRED or self.default is False:
            return ""
        return format_argument_value(self.default)

    def _parse_item(self, text: str) -> Any:
        if self.choices:
            choices_by_text = {str(choice): choice for choice in self.choices}
            require(
                text in choices_by_text,
                f"{self.display_name} must be one of {', '.join(choices_by_text)}, not {text!r}.",
            )
            return choices_by_text[text]
        try:
            return self.value_type(text)
        except ValueError:
            expected = _TYPE_DESCRIPTIONS[self.value_type]
            if self.is_nullable:
                expected += " or None"
            raise UserError(f"{self.display_name} must be {expected}, not {text!r}.") from None


@dataclass(frozen=True, kw_only=True)
class CommandSpec:
    """The interface of one command.

    Attributes:
        name: The words after `kinoray`, such as "train tsm".
        description: The docstring of the config class.
        options: The options in declaration order.
        aliases: Replacements for other programs' flags, such as {"--npb": "--batch-norm train"}.
    """

    name: str
    description: str
    options: Sequence[OptionSpec]
    aliases: Mapping[str, str]

    def format_usage(self) -> str:
        """Return the usage line, such as `kinoray export MODEL --out FILE [OPTIONS]`."""
        words = ["kinoray", self.name]
        for option in self.options:
            if option.default is REQUIRED:
                words.append(option.format_usage())
            elif option.info.positional:
                words.append(f"[{option.format_usage()}]")
        return " ".join([*words, "[OPTIONS]"])

    def group_options(self) -> dict[str, list[OptionSpec]]:
        """Return the options by heading. The positional arguments come first."""
        groups: dict[str, list[OptionSpec]] = {heading: [] for heading in _LEADING_HEADINGS}
        for option in self.options:
            heading = POSITIONAL_HEADING if option.info.positional else option.info.group
            groups.setdefault(heading, []).append(option)
        return {heading: options for heading, options in groups.items() if options}

    def with_preset(self, presets: Mapping[str, Any], preset: str) -> CommandSpec:
        """Return a copy that has the defaults of the config `presets[preset]`, and lists the choices of --preset."""
        options = []
        for option in self.options:
            if option.name == "preset":
                options.append(replace(option, default=preset, choices=tuple(presets)))
            else:
                options.append(replace(option, default=getattr(presets[preset], option.name)))
        return replace(self, options=options)


def create_command_spec(config_class: type, name: str, aliases: Mapping[str, str] | None = None) -> CommandSpec:
    """Return the interface of the command `name`, whose options are the fields of `config_class`."""
    annotations = get_type_hints(config_class)
    defaults = {field.name: field.default for field in fields(config_class)}
    options = [
        _create_option_spec(field_name, info, annotations[field_name], defaults[field_name])
        for field_name, info in get_options(config_class).items()
    ]
    description = inspect.getdoc(config_class) or ""
    return CommandSpec(name=name, description=description, options=options, aliases=aliases or {})


def format_help(command: CommandSpec) -> str:
    """Return the usage line, the description, the grouped options and the aliases of `command`."""
    width = min(max(shutil.get_terminal_size().columns, MIN_HELP_WIDTH), MAX_HELP_WIDTH)
    sections = [f"usage: {command.format_usage()}"]
    sections += ["\n".join(_wrap_text(paragraph, width)) for paragraph in command.description.split("\n\n")]

    for heading, options in command.group_options().items():
        entries = [_format_help_entry(option.format_usage(), _describe_option(option), width) for option in options]
        sections.append("\n".join([f"{heading}:", *entries]))

    if command.aliases:
        entries = [
            _format_help_entry(alias, f"Same as {replacement}." if replacement else "Accepted and ignored.", width)
            for alias, replacement in command.aliases.items()
        ]
        sections.append("\n".join(["Aliases:", *entries]))
    return "\n\n".join(sections) + "\n"


def format_argument_value(value: Any) -> str:
    """Return `value` as it is typed on the command line, or "on" or "off" for a boolean."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, tuple):
        return " ".join(map(format_argument_value, value))
    return f"{value:g}" if isinstance(value, float) else str(value)


def _create_option_spec(name: str, info: OptionInfo, annotation: Any, default: Any) -> OptionSpec:
    """Unwrap `annotation` from the outside in: `X | None`, then `tuple[X, ...]`, then `Literal[...]`."""
    annotation = _resolve_type_alias(annotation)
    is_nullable = get_origin(annotation) is Union
    if is_nullable:
        (annotation,) = (_resolve_type_alias(member) for member in get_args(annotation) if member is not NoneType)

    tuple_length: int | Literal["*"] | None = None
    if get_origin(annotation) is tuple:
        item_types = get_args(annotation)
        tuple_length = "*" if item_types[-1] is Ellipsis else len(item_types)
        annotation = _resolve_type_alias(item_types[0])

    choices = get_args(annotation) if get_origin(annotation) is Literal else ()
    value_type = type(choices[0]) if choices else annotation
    if value_type not in (bool, int, float, str, Path):
        raise TypeError(f"the option {name} has the unsupported type {annotation}")
    return OptionSpec(
        name=name,
        info=info,
        default=default,
        value_type=value_type,
        choices=choices,
        tuple_length=tuple_length,
        is_nullable=is_nullable,
    )


def _resolve_type_alias(annotation: Any) -> Any:
    return annotation.__value__ if isinstance(annotation, TypeAliasType) else annotation


def _describe_option(option: OptionSpec) -> str:
    default = option.format_default()
    return f"{option.info.help} (default: {default})" if default else option.info.help


def _format_help_entry(term: str, description: str, width: int) -> str:
    """Lay out `term` and `description` in two columns. A long `term` gets a separate line."""
    term = f"  {term}  "
    lines = [" " * DESCRIPTION_COLUMN + line for line in _wrap_text(description, width - DESCRIPTION_COLUMN)]
    if len(term) > DESCRIPTION_COLUMN:
        lines.insert(0, term.rstrip())
    else:
        lines[0] = term + lines[0][len(term) :]
    return "\n".join(lines)


def _wrap_text(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False) or [""]
