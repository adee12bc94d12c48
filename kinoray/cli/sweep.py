"""`kinoray sweep`: train a grid of hyperparameters and seeds, and compare the results."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kinoray.config.options import REQUIRED, CommandConfig, option
from kinoray.config.parser import parse_known_options
from kinoray.console import format_command, print_json, print_table, print_text
from kinoray.errors import UserError, format_truncated_list, pluralize
from kinoray.tasks.metric_formats import METRICS, UNSHARED_NOTE, format_baseline
from kinoray.training.command_line import check_model_buildable, format_option_value, warn_unused_options
from kinoray.training.sweep.plan import SweepPlan, read_sweep_plan
from kinoray.training.sweep.report import Comparison, TrialGroup, compare_groups, get_metric_names
from kinoray.training.sweep.run import SweepResult, execute_sweep

MAX_PRINTED_NOTES = 4  # of those that differ between trials, as counts do between folds


@dataclass(frozen=True, kw_only=True)
class SweepConfig(CommandConfig):
    """Train every combination of a grid of options, and compare the results.

    Any option of `kinoray train` after FILE, such as --data or --preset, applies to every trial.
    """

    file: Path = option(REQUIRED, "YAML file with the sections `job`, `settings` and `grid`.", positional=True)
    out: str | None = option(
        None,
        "Sweep directory. Repeating the command resumes the sweep there.",
        metavar="DIRECTORY",
        default_hint="runs/<file>-<digest of the options and the dataset>",
    )
    at_once: int | None = option(
        None, "Maximum number of concurrent trials.", ge=1, default_hint="as many as the resources allow"
    )
    dry_run: bool = option(False, "Validate and list the trials without training.")
    json: bool = option(False, "Print the results table and the trials as JSON.")


def run_sweep(arguments: list[str]) -> None:
    """Run `kinoray sweep` with `arguments`. If a trial fails, raise `UserError` after printing the results."""
    config, train_arguments = parse_known_options(SweepConfig, "sweep", arguments)
    plan = read_sweep_plan(config.file, train_arguments)
    warn_unused_options(plan.family, [point.config for point in plan.points])
    if config.dry_run:
        for point in plan.points:
            check_model_buildable(plan.family, point.config)
        _print_plan(plan, as_json=config.json)
        return

    with execute_sweep(plan, output_directory=config.out, max_concurrency=config.at_once) as result:
        if config.json:
            print_json(result.to_json())
        else:
            _print_result(result)
        if result.errors:
            lines = [f"{pluralize(len(result.errors), 'trial')} failed. Run the same command again to retry."]
            lines += [f"  {log_path}: {error}" for log_path, error in result.errors.items()]
            raise UserError("\n".join(lines))


def _print_plan(plan: SweepPlan, as_json: bool) -> None:
    if as_json:
        print_json([point.grid_values for point in plan.points])
        return
    names = plan.grid_options
    rows = [[format_option_value(point.grid_values.get(name, "")) for name in names] for point in plan.points]
    print_table(names, rows, text_columns=len(names))


def _print_result(result: SweepResult) -> None:
    groups = result.groups
    metric = next(iter(get_metric_names(groups)), "top1")
    metric_format = METRICS[metric]
    format_spec = metric_format.format_spec
    comparisons = compare_groups(groups, metric)
    columns = {
        "settings": [group.name for group in groups],
        "trials": [f"{len(group.metrics.get(metric, []))} of {group.trial_count}" for group in groups],
        metric_format.title: [_format_cell(group.compute_mean(metric), format_spec) for group in groups],
        "95% interval": [metric_format.format_interval(group.intervals.get(metric)) for group in groups],
        "vs. best": [_format_comparison(comparison, format_spec) for comparison in comparisons],
        "unshared": [_format_cell(group.compute_unshared_mean(metric), format_spec) for group in groups],
        "std": [_format_cell(group.compute_std(metric), format_spec) for group in groups],
        "params": [_format_cell(group.parameter_count, ",.2f", scale=1e-6, unit="M") for group in groups],
        "clips/s": [_format_cell(group.clips_per_second, ",.1f") for group in groups],
    }
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    print_table(list(columns), zip(*columns.values(), strict=True))

    legend = f"Validation {metric_format.title} after the last epoch, averaged over seeds and folds"
    baselines = [scores["majority_baseline"] for scores in _get_validations(groups) if "majority_baseline" in scores]
    if metric == "top1" and baselines:
        legend += f" ({format_baseline(statistics.mean(baselines))})"
    print_text(f"\n{legend}.")
    if any(comparison and comparison.is_within_interval for comparison in comparisons):
        print_text("~ marks a difference that is within the 95% interval, so it may be due to chance.")
    if "unshared" in columns:
        print_text(UNSHARED_NOTE)
    for note in _collect_notes(groups):
        print_text(note)
    print_text(f"Wrote {' and '.join(map(str, result.report_files))}. Compare the runs with: {format_command('ui')}")


def _get_validations(groups: Sequence[TrialGroup]) -> list[dict[str, Any]]:
    return [validation for group in groups for validation in group.validations]


def _collect_notes(groups: Sequence[TrialGroup]) -> list[str]:
    """Return the sentences that qualify the scores of `groups`, each once."""
    notes = []
    constant_groups = [
        group.name for group in groups if any(scores.get("only_predicted_class") for scores in group.validations)
    ]
    if constant_groups:
        notes.append(f"A trial predicts only one class with the settings {format_truncated_list(constant_groups)}.")
    if any(scores.get("missing_classes") for scores in _get_validations(groups)):
        notes.append("Some classes have no validation videos, and the means over classes leave them out.")
    trial_notes = dict.fromkeys(note for group in groups for note in group.notes)
    return notes + list(trial_notes)[:MAX_PRINTED_NOTES]


def _format_comparison(comparison: Comparison | None, format_spec: str) -> str:
    if comparison is None:
        return ""
    return f"{'~ ' if comparison.is_within_interval else ''}{comparison.difference:+{format_spec}}"


def _format_cell(value: float | None, format_spec: str, scale: float = 1, unit: str = "") -> str:
    return "" if value is None else format(value * scale, format_spec) + unit
