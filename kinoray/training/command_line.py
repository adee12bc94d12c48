"""Converts between the command line of `kinoray train` and a training config. `kinoray sweep` uses it too.

Nothing here imports torch unless it has to inspect or build a model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from kinoray.config.options import get_options
from kinoray.config.parser import convert_to_arguments, parse_with_presets
from kinoray.config.train import TrainConfig
from kinoray.console import print_warning
from kinoray.errors import format_option_name, require
from kinoray.loading import open_model
from kinoray.models.family import ModelFamily
from kinoray.models.registry import get_model_class
from kinoray.storage import StoragePath

MAX_OPTIONS_IN_RUN_NAME = 6


def parse_train_config(
    family: ModelFamily, arguments: Sequence[str], default_overrides: Mapping[str, Any] | None = None
) -> TrainConfig:
    """Parse `arguments` for `family` without validating them. `default_overrides` replaces values in the preset."""
    presets = {name: replace(preset, **default_overrides or {}) for name, preset in family.presets.items()}
    return parse_with_presets(presets, f"train {family.name}", arguments, family.flag_aliases)


def resolve_train_config(family: ModelFamily, arguments: Sequence[str]) -> TrainConfig:
    """Parse and validate `arguments` for `family`, and apply the options that the model to fine-tune determines.

    Raises:
        UserError: If an argument is invalid, or contradicts the model to fine-tune.
    """
    config = parse_train_config(family, arguments)
    config.validate()
    if not config.source_model:
        return config

    inherited_options = get_model_class(family).get_inherited_options(config, open_model)
    # With the inherited values as defaults, a value that still differs must have been set explicitly.
    config = parse_train_config(family, arguments, inherited_options)
    for name, inherited_value in inherited_options.items():
        value = getattr(config, name)
        require(
            value == inherited_value,
            f"The model to fine-tune has {name} {format_option_value(inherited_value)}, "
            f"not {format_option_value(value)}. Omit {format_option_name(name)}, or fine-tune a different model.",
        )
    return config


def check_model_buildable(family: ModelFamily, config: TrainConfig) -> None:
    """Raise `UserError` if no model of `family` can be built from `config`. This is the check of `--dry-run`."""
    get_model_class(family).check_train_config(config, open_model)


def format_train_arguments(family: ModelFamily, config: TrainConfig) -> list[str]:
    """Return the arguments that `resolve_train_config` converts back to `config`."""
    options = {"preset": config.preset} | get_changed_options(family, config)
    return convert_to_arguments(options, config, source=f"train {family.name}")


def get_changed_options(family: ModelFamily, config: TrainConfig) -> dict[str, Any]:
    """Return the options of `config` whose values differ from its preset in `family`."""
    preset_values = asdict(family.presets[config.preset])
    return {name: value for name, value in asdict(config).items() if value != preset_values[name]}


def warn_unused_options(family: ModelFamily, configs: Sequence[TrainConfig]) -> None:
    """Warn about each option that differs from the preset although it has no effect in any of `configs`."""
    unused_options_by_config = [config.get_unused_options() for config in configs]
    changed_names = dict.fromkeys(name for config in configs for name in get_changed_options(family, config))
    for name in changed_names:
        if all(name in unused_options for unused_options in unused_options_by_config):
            reason = unused_options_by_config[0][name]
            print_warning(f"{format_option_name(name)} has no effect {reason}.")


def format_run_name(family: ModelFamily, config: TrainConfig) -> str:
    """Return an MLflow run name that says how `config` differs from its preset, such as "tsm small lr=0.01"."""
    options = get_options(config)
    # In reverse order the options of the family come first. Most experiments vary those.
    changes = [
        (name, value)
        for name, value in reversed(get_changed_options(family, config).items())
        if options[name].is_hyperparameter
    ]

    parts = []
    if config.out:
        parts.append(f"{StoragePath.parse(config.out).name}:")
    parts += [family.name, config.preset]
    if changes:
        parts.append(format_options(dict(changes[:MAX_OPTIONS_IN_RUN_NAME])))
    if len(changes) > MAX_OPTIONS_IN_RUN_NAME:
        parts.append("…")
    if config.data != type(config).data:
        parts.append(f"on {StoragePath.parse(config.data).name}")
    return " ".join(parts)


def format_options(options: Mapping[str, Any]) -> str:
    """Return `options` as a label for a run, such as "shift=false lr_steps=1,2"."""
    return " ".join(f"{name}={format_option_value(value)}" for name, value in options.items())


def format_option_value(value: Any) -> str:
    """Return `value` without spaces, as it appears in the names of runs and of trial directories."""
    if isinstance(value, tuple | list):
        return ",".join(map(format_option_value, value))
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)
