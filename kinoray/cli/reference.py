"""Generates the CLI reference from the config classes. `python -m kinoray.cli.reference` rewrites docs/cli.md."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from kinoray.cli.main import COMMANDS, get_command_summaries
from kinoray.config.command_spec import (
    POSITIONAL_HEADING,
    CommandSpec,
    OptionSpec,
    create_command_spec,
    format_argument_value,
)
from kinoray.models.family import ModelFamily
from kinoray.models.registry import list_families

REFERENCE_PATH = Path(__file__).parents[2] / "docs" / "cli.md"

_INTRODUCTION = """\
# CLI reference

<!-- Generated from the config classes by `python -m kinoray.cli.reference`. Do not edit. -->

`kinoray COMMAND --help` prints the same information. These rules apply to every command:

- A flag may be spelled with hyphens or underscores, and `--flag=value` is the same as `--flag value`. If a flag is
  repeated, the last value applies.
- Every boolean flag has a `--no-` form, such as `--no-flip`. An optional value is unset with `None`, as in
  `--frozen-stages None`.
- `--json` prints one JSON value on stdout. Messages and progress go to stderr.
- The exit code is 0 on success, 2 for an error in the command or its input, and 130 after Ctrl-C or SIGTERM."""

_TRAIN_INTRODUCTION = """\
## kinoray train

```
kinoray train FAMILY [OPTIONS]
```

Every family takes the options in this section, and adds those in its own section. The preset overrides the defaults
that are listed here; each family's section has a table of those overrides. `kinoray train FAMILY --preset NAME --help`
shows the defaults with a preset applied. In a `--config` file, the key of an option is its flag without the leading
hyphens."""


def generate_reference() -> str:
    """Return the content of docs/cli.md."""
    index_rows = [
        (f"[`{name}`](#kinoray-{name.replace(' ', '-')})", _escape_text(summary))
        for name, summary in get_command_summaries().items()
    ]
    blocks = [_INTRODUCTION, _format_table(["Command", "Purpose"], index_rows)]
    for name, command in COMMANDS.items():
        if command.config_class is None:
            blocks += _format_train_commands(list(list_families().values()))
            continue
        module = import_module(f"kinoray.cli.{command.module}")
        aliases = module.ALIASES if command.has_aliases else None
        blocks += _format_command(create_command_spec(getattr(module, command.config_class), name, aliases))
    return "\n\n".join(blocks) + "\n"


def _format_train_commands(families: Sequence[ModelFamily]) -> list[str]:
    """Return the section of the options that all `families` share, followed by a section for each family."""
    specs = [
        create_command_spec(type(family.default_config), f"train {family.name}", family.flag_aliases)
        for family in families
    ]
    common_options = [option for option in specs[0].options if all(option in spec.options for spec in specs)]
    blocks = [_TRAIN_INTRODUCTION, _format_option_table(replace(specs[0], options=common_options))]
    for family, spec in zip(families, specs, strict=True):
        family_options = [option for option in spec.options if option not in common_options]
        blocks += _format_command(replace(spec, options=family_options))
        blocks += _format_presets(family, spec)
    return blocks


def _format_command(spec: CommandSpec) -> list[str]:
    blocks = [f"## kinoray {spec.name}", f"```\n{spec.format_usage()}\n```", _escape_text(spec.description)]
    if spec.options:
        blocks.append(_format_option_table(spec))
    if spec.aliases:
        rows = [
            (f"`{alias}`", f"`{replacement}`" if replacement else "(accepted and ignored)")
            for alias, replacement in spec.aliases.items()
        ]
        blocks.append(_format_table(["Alias", "Same as"], rows))
    return blocks


def _format_option_table(spec: CommandSpec) -> str:
    groups = spec.group_options()
    show_headings = len(groups.keys() - {POSITIONAL_HEADING}) > 1
    rows = []
    for heading, options in groups.items():
        if show_headings:
            rows.append((f"**{heading}**", "", ""))
        for option in options:
            default = _escape_text(option.format_default())
            rows.append((f"`{option.format_usage()}`", default, _describe_option(option)))
    return _format_table(["Option", "Default", "Description"], rows)


def _describe_option(option: OptionSpec) -> str:
    description = _escape_text(option.info.help)
    bounds = option.info.format_range()
    return f"{description} Must be {bounds}." if bounds else description


def _format_presets(family: ModelFamily, spec: CommandSpec) -> list[str]:
    """Return a table of the options that any preset of `family` overrides."""
    rows = []
    for option in spec.options:
        values = [getattr(preset, option.name) for preset in family.presets.values()]
        if option.name != "preset" and any(value != option.default for value in values):
            rows.append((f"`{option.display_name}`", *map(format_argument_value, values)))
    default_preset = next(iter(family.presets))
    return [
        f"The presets differ from the defaults in these options. The default preset is `{default_preset}`.",
        _format_table(["Option", *(f"`{name}`" for name in family.presets)], rows),
    ]


def _format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [_format_row(header), "|" + "---|" * len(header)]
    lines += [_format_row(row) for row in rows]
    return "\n".join(lines)


def _format_row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _escape_text(text: str) -> str:
    """Escape `<` outside code spans, where Markdown would read a placeholder such as <file> as an HTML tag."""
    return re.sub(r"(`[^`]*`)|<", lambda match: match[1] or r"\<", text)


if __name__ == "__main__":
    REFERENCE_PATH.write_text(generate_reference(), encoding="utf-8")
