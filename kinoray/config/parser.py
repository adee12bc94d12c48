"""Parses command-line arguments and YAML files into a config dataclass.

A flag may be spelled with hyphens or underscores, and if it is repeated, the last value applies. Every boolean has
a `--no-` form, and an option of type `X | None` accepts the value `None`.

YAML values stay strings and are converted as flags are, because PyYAML would read 1e-3 as a string.
"""

import argparse
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NoReturn

import yaml

from kinoray.config.command_spec import CommandSpec, OptionSpec, create_command_spec, format_help
from kinoray.config.options import REQUIRED, CommandConfig
from kinoray.config.train import TrainConfig
from kinoray.errors import UserError, format_option_name, format_suggestion, require
from kinoray.storage import StoragePath

YamlValue = str | list[str]


def parse_options[Config: CommandConfig](
    config_class: type[Config], command: str, arguments: Sequence[str], aliases: Mapping[str, str] | None = None
) -> Config:
    """Parse and validate the arguments of a command. With `--help`, print the help and exit.

    Args:
        config_class: The dataclass that declares the options.
        command: The words after `kinoray`, for the help and for error messages.
        arguments: The arguments after those words.
        aliases: Replacements for other programs' flags, as `normalize_arguments` takes them.

    Raises:
        UserError: If an argument is unknown, missing or invalid.
    """
    parser = _CommandParser(create_command_spec(config_class, command, aliases))
    config = config_class(**parser.parse_values(arguments))
    config.validate()
    return config


def parse_known_options[Config: CommandConfig](
    config_class: type[Config], command: str, arguments: Sequence[str]
) -> tuple[Config, list[str]]:
    """Like `parse_options`, but return the unknown arguments along with the config instead of rejecting them."""
    parser = _CommandParser(create_command_spec(config_class, command))
    values, unknown_arguments = parser.parse_known_values(arguments)
    config = config_class(**values)
    config.validate()
    return config, unknown_arguments


def parse_with_presets(
    presets: Mapping[str, TrainConfig], command: str, arguments: Sequence[str], aliases: Mapping[str, str]
) -> TrainConfig:
    """Like `parse_options`, but start from one of `presets` and return the config without validating it.

    Flags override the `--config` file, which overrides the preset. The default preset is the first one.
    """
    spec = create_command_spec(type(next(iter(presets.values()))), command, aliases)

    # These two options are parsed first, because they determine the defaults of the others, which --help shows.
    source_options = [option for option in spec.options if option.name in ("preset", "config")]
    source_parser = _CommandParser(replace(spec, options=source_options), add_help=False)
    sources, _ = source_parser.parse_known_values(arguments)
    config_path = Path(sources.get("config") or "")
    file_options = read_options(read_yaml_file(config_path), config_path) if sources.get("config") else {}

    file_preset = file_options.pop("preset", next(iter(presets)))
    preset = sources.get("preset", str(file_preset))
    require(preset in presets, f"Unknown preset {preset}. Choose one of: {', '.join(presets)}.")

    parser = _CommandParser(spec.with_preset(presets, preset))
    file_values = parser.parse_values(convert_to_arguments(file_options, presets[preset], config_path))
    values = file_values | parser.parse_values(arguments) | {"preset": preset}
    return replace(presets[preset], **values)


def normalize_arguments(arguments: Sequence[str], aliases: Mapping[str, str]) -> list[str]:
    """Return `arguments` with hyphens for the underscores in flags, and with `aliases` replaced.

    An alias maps a flag to its space-separated replacement, such as {"--npb": "--batch-norm train"}. A key with a
    value, such as "--arch=mobilenetv2", matches only that value, with or without the equals sign. Arguments after
    `--` are not changed.
    """
    pending = list(arguments)
    normalized = []
    while pending and pending[0] != "--":
        argument = pending.pop(0)
        if not re.match("--?[A-Za-z]", argument):  # a value, such as the file name -5_x.mp4
            normalized.append(argument)
            continue
        flag, equals_sign, value = argument.partition("=")
        flag = flag.replace("_", "-")
        if not equals_sign and pending and f"{flag}={pending[0]}" in aliases:
            normalized += aliases[f"{flag}={pending.pop(0)}"].split()
        elif equals_sign and f"{flag}={value}" in aliases:
            normalized += aliases[f"{flag}={value}"].split()
        elif flag in aliases:
            normalized += aliases[flag].split()
            if equals_sign:
                normalized.append(value)
        else:
            normalized.append(flag + equals_sign + value)
    return normalized + pending


class _CommandParser(argparse.ArgumentParser):
    """An argument parser for a `CommandSpec`, which raises `UserError` instead of exiting."""

    def __init__(self, command: CommandSpec, add_help: bool = True) -> None:
        super().__init__(f"kinoray {command.name}", add_help=add_help, allow_abbrev=False)
        self._command = command
        self._flags: list[str] = []
        for option in command.options:
            self._flags += self._add_option(option).option_strings

    def parse_values(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Return the values that `arguments` set, by field name."""
        values, unknown_arguments = self.parse_known_values(arguments)
        if unknown_arguments:
            argument = unknown_arguments[0]
            flag = argument.partition("=")[0]
            if not flag.startswith("-") or flag in self._flags:  # A known flag is left over only after `--`.
                self.error(f"Unexpected argument {argument}.")
            self.error(f"Unknown option {flag}.{format_suggestion(flag, self._flags)}")
        return values

    def parse_known_values(self, arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
        """Return the values that `arguments` set, by field name, and the arguments that match no option."""
        arguments = self._split_tuple_flags(normalize_arguments(arguments, self._command.aliases))
        namespace, unknown_arguments = self.parse_known_args(arguments)
        values = {}
        for option in self._command.options:
            argument = getattr(namespace, option.name)
            if argument is not None:
                values[option.name] = argument if option.is_boolean else option.parse_value(argument)
        return values, [argument for argument in unknown_arguments if argument != "--"]

    def format_help(self) -> str:
        return format_help(self._command)

    def error(self, message: str) -> NoReturn:
        sentence = message[0].upper() + message[1:]
        if not sentence.endswith((".", "?")):
            sentence += "."
        raise UserError(f"{sentence} See `{self.prog} --help`.")

    def _add_option(self, option: OptionSpec) -> argparse.Action:
        """Register `option`. argparse collects its strings, or leaves None if it is absent."""
        is_required = option.default is REQUIRED
        if option.info.positional:
            count = option.tuple_length or (None if is_required else "?")
            return self.add_argument(option.name, nargs=count, metavar=option.display_name)

        flags = [format_option_name(option.name), *option.info.aliases]
        if option.is_boolean:
            return self.add_argument(*flags, dest=option.name, action=argparse.BooleanOptionalAction)
        return self.add_argument(*flags, dest=option.name, nargs=option.tuple_length, required=is_required)

    def _split_tuple_flags(self, arguments: Sequence[str]) -> list[str]:
        """Rewrite `--flag=1 2` as `--flag 1 2`, because argparse allows only one value after an equals sign."""
        tuple_flags = {option.display_name for option in self._command.options if option.tuple_length}
        result = []
        for argument in arguments:
            flag, equals_sign, value = argument.partition("=")
            if equals_sign and flag.startswith("-") and flag in tuple_flags:
                result += [flag, value]
            else:
                result.append(argument)
        return result


def read_yaml_file(path: Path) -> yaml.Node | None:
    """Return the root node of the YAML file at `path`, or None if the file is empty."""
    require(StoragePath.parse(path).is_file(), f"The file {path} does not exist.")
    try:
        return yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error


def read_mapping(node: yaml.Node | None, path: Path) -> dict[str, yaml.Node]:
    """Return the entries of the mapping `node` in the file `path`, with hyphens in keys replaced by underscores."""
    if node is None:
        return {}
    require(
        isinstance(node, yaml.MappingNode),
        f"{format_location(node, path)}: expected lines of the form `name: value`.",
    )
    entries: dict[str, yaml.Node] = {}
    for key_node, value_node in node.value:
        name = str(key_node.value).strip().replace("-", "_")
        require(name not in entries, f"{format_location(key_node, path)}: {name} is set twice.")
        require(value_node.value != "", f"{format_location(key_node, path)}: {name} has no value.")
        entries[name] = value_node
    return entries


def get_sequence_items(node: yaml.Node) -> list[yaml.Node]:
    """Return the items of the sequence `node`. Any other node is treated as a sequence of one item."""
    return node.value if isinstance(node, yaml.SequenceNode) else [node]


def read_option_value(name: str, node: yaml.Node, path: Path) -> YamlValue:
    """Return the scalar or the list of scalars in `node`, which is the value of option `name` in the file `path`."""
    items = get_sequence_items(node)
    require(
        all(isinstance(item, yaml.ScalarNode) for item in items),
        f"{format_location(node, path)}: {name} takes a scalar or a list of scalars. Options cannot be nested.",
    )
    values = ["None" if item.tag.endswith(":null") else item.value for item in items]
    return values if isinstance(node, yaml.SequenceNode) else values[0]


def read_options(node: yaml.Node | None, path: Path) -> dict[str, YamlValue]:
    """Return the option values in the mapping `node` of the file `path`, keyed by field name."""
    return {name: read_option_value(name, value_node, path) for name, value_node in read_mapping(node, path).items()}


def format_location(node: yaml.Node, path: Path) -> str:
    """Return the file `path` and the line of `node`, for an error message."""
    return f"{path}, line {node.start_mark.line + 1}"


def convert_to_arguments(options: Mapping[str, Any], config: Any, source: object) -> list[str]:
    """Return the command-line arguments that set `options`.

    Args:
        options: Values by field name, either strings from a YAML file or the typed values of a config.
        config: Any instance of the config class, which defines the valid names and which of them are booleans.
        source: The origin of `options`, such as a file path, for error messages.
    """
    fields = asdict(config)
    arguments = []
    for name, value in options.items():
        require(name in fields, f"{source}: unknown option {name}.{format_suggestion(name, fields)}")
        if isinstance(fields[name], bool):
            is_enabled = yaml.SafeLoader.bool_values.get(str(value).lower())
            require(is_enabled is not None, f"{source}: {name} must be true or false, not {value}.")
            arguments.append(format_option_name(name if is_enabled else f"no_{name}"))
        elif isinstance(value, list | tuple):
            arguments += [format_option_name(name), *map(str, value)]
        else:
            arguments.append(f"{format_option_name(name)}={value}")
    return arguments
