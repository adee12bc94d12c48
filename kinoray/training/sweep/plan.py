"""Reads a sweep file, and expands its grid into training configs."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from kinoray.config.parser import (
    YamlValue,
    convert_to_arguments,
    format_location,
    get_sequence_items,
    read_mapping,
    read_option_value,
    read_options,
    read_yaml_file,
)
from kinoray.config.train import TrainConfig
from kinoray.errors import format_option_name, format_suggestion, require
from kinoray.models.family import ModelFamily
from kinoray.models.registry import list_families
from kinoray.training.command_line import parse_train_config, resolve_train_config

SECTIONS = ("job", "settings", "grid")
REPLICATE_OPTIONS = ("seed", "fold")  # Trials that differ only in these options are averaged.
RESERVED_OPTIONS = ("out", "name", "parent_run", "json", "dry_run")  # The sweep sets these for each trial.
MAX_TRIALS = 1000

Grid = Mapping[str, Sequence[YamlValue]]


@dataclass(frozen=True)
class GridPoint:
    """One combination of a grid: the complete `config`, and the `grid_values` in it that the grid set."""

    config: TrainConfig
    grid_values: dict[str, Any]


@dataclass(frozen=True)
class SweepPlan:
    """A validated sweep file.

    Attributes:
        path: The sweep file.
        family: The model family of every trial.
        base_config: The config before any grid value is applied. It need not be valid by itself.
        points: The distinct combinations of the grid.
    """

    path: Path
    family: ModelFamily
    base_config: TrainConfig
    points: list[GridPoint]

    @property
    def grid_options(self) -> list[str]:
        """The names of the options that the grid sets, in order of first appearance."""
        return list(dict.fromkeys(name for point in self.points for name in point.grid_values))


def read_sweep_plan(path: Path, train_arguments: Sequence[str]) -> SweepPlan:
    """Read the sweep file at `path`, and validate the config of every trial before any of them starts.

    The grid values override the command-line `train_arguments`, which override the `settings` of the file.

    Raises:
        UserError: If the file or the config of any trial is invalid.
    """
    sections = read_mapping(read_yaml_file(path), path)
    for name in sections:
        require(
            name in SECTIONS,
            f"{path}: unknown section {name}. A sweep file has the sections job, settings and grid."
            + format_suggestion(name, SECTIONS),
        )
    family = _read_family(sections.get("job"), path)
    require("grid" in sections, f"{path} has no `grid` section, which lists the values to try for each option.")
    file_options = read_options(sections.get("settings"), path)
    grids = [_read_grid(node, path) for node in get_sequence_items(sections["grid"])]

    trial_count = sum(math.prod(map(len, grid.values())) for grid in grids)
    require(
        1 <= trial_count <= MAX_TRIALS,
        f"{path} defines {trial_count:,} trials, but a sweep must have 1 to {MAX_TRIALS:,}.",
    )
    grid_options = [name for grid in grids for name in grid]
    _check_option_conflicts(path, file_options, grid_options, train_arguments)

    base_arguments = [*convert_to_arguments(file_options, family.default_config, path), *train_arguments]
    points_by_config: dict[TrainConfig, GridPoint] = {}
    for grid in grids:
        for combination in _iterate_combinations(grid):
            grid_arguments = convert_to_arguments(combination, family.default_config, path)
            config = resolve_train_config(family, [*base_arguments, *grid_arguments])
            grid_values = {name: getattr(config, name) for name in combination}
            points_by_config.setdefault(config, GridPoint(config, grid_values))
    return SweepPlan(path, family, parse_train_config(family, base_arguments), list(points_by_config.values()))


def _read_family(node: yaml.Node | None, path: Path) -> ModelFamily:
    families = list_families()
    choices = ", ".join(families)
    name = str(node.value).strip().lower() if node else ""
    require(name, f"{path} needs a line `job:` with one of {choices}.")
    require(name in families, f"{path}: job must be one of {choices}, not {name}.")
    return families[name]


def _read_grid(node: yaml.Node, path: Path) -> Grid:
    grid = {}
    for name, values_node in read_mapping(node, path).items():
        grid[name] = [read_option_value(name, item, path) for item in get_sequence_items(values_node)]
        require(grid[name], f"{format_location(values_node, path)}: {name} has no values.")
    return grid


def _check_option_conflicts(
    path: Path, file_options: Collection[str], grid_options: Collection[str], train_arguments: Sequence[str]
) -> None:
    """Reject options that would be overridden without notice, either by the sweep or by its grid."""
    flags = {argument.partition("=")[0].replace("_", "-").replace("--no-", "--") for argument in train_arguments}
    for name in RESERVED_OPTIONS:
        is_set = name in file_options or name in grid_options or format_option_name(name) in flags
        require(not is_set, f"A sweep sets each trial's {name} itself. Remove that option.")
    for name in grid_options:
        flag = format_option_name(name)
        require(flag not in flags, f"{flag} is in the grid of {path}. Change its values there.")


def _iterate_combinations(grid: Grid) -> Iterator[dict[str, YamlValue]]:
    for values in itertools.product(*grid.values()):
        yield dict(zip(grid, values, strict=True))
