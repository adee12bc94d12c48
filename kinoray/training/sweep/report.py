"""Aggregates the results of a sweep over seeds and folds, and writes them as a table and a plot."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kinoray.storage import StoragePath
from kinoray.tables import write_csv
from kinoray.tasks.intervals import TAIL_PROBABILITY, Interval
from kinoray.tasks.metric_formats import METRICS, find_headline_metric, split_intervals
from kinoray.training.command_line import format_options
from kinoray.training.sweep.plan import REPLICATE_OPTIONS
from kinoray.training.sweep.trials import Trial

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TABLE_FILE = "table.csv"
PLOT_FILE = "plot.png"
MAX_PLOTTED_GROUPS = 60
MAX_PLOT_LABEL_LENGTH = 60


@dataclass(frozen=True)
class TrialGroup:
    """The results of the trials that differ only in seed or fold.

    Attributes:
        grid_values: The grid values that the trials have in common.
        trial_count: The number of trials, including those that failed.
        metrics: For each validation metric, its value in each successful trial. These are from the last epoch,
            because the best epoch is selected on the same validation videos, which biases its metrics.
        parameter_count: The number of model parameters, or None if no trial succeeded.
        clips_per_second: The mean training throughput, or None if no trial measured it.
        intervals: The 95% interval of each metric's mean, if every successful trial has an interval for it.
        validations: The `ValidationResult.summary` of each successful trial's last epoch. It is empty for a trial
            of kinoray 0.2.0.
        notes: The distinct sentences that qualify the trials' scores.
    """

    grid_values: dict[str, Any]
    trial_count: int
    metrics: dict[str, list[float]]
    parameter_count: int | None
    clips_per_second: float | None
    intervals: dict[str, Interval] = field(default_factory=dict)
    validations: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The label of the group in the table and the plot."""
        return format_options(self.grid_values) or "all"

    def compute_mean(self, metric: str) -> float | None:
        """Return the mean of `metric`, or None if no trial reported it."""
        values = self.metrics.get(metric, [])
        return statistics.mean(values) if values else None

    def compute_std(self, metric: str) -> float | None:
        """Return the sample standard deviation of `metric`, or None if fewer than two trials reported it."""
        values = self.metrics.get(metric, [])
        return statistics.stdev(values) if len(values) > 1 else None

    def compute_unshared_mean(self, metric: str) -> float | None:
        """Return the mean of `metric` on the unshared validation videos, or None unless every trial reported one."""
        values: list[Any] = [(validation.get("unshared") or {}).get(metric) for validation in self.validations]
        return statistics.mean(values) if values and None not in values else None


@dataclass(frozen=True)
class Comparison:
    """How the mean of a group's headline metric compares with that of the best group.

    Attributes:
        difference: The group's mean minus the best mean.
        is_within_interval: Whether either mean lies in the interval of the other, or None if one has no interval.
    """

    difference: float
    is_within_interval: bool | None


def group_trials(trials: Sequence[Trial]) -> list[TrialGroup]:
    """Read the summaries of `trials`, and aggregate them over seeds and folds. Shared stages are omitted."""
    trials_by_values = defaultdict(list)
    for trial in trials:
        if trial.grid_values is not None:
            values = tuple((name, value) for name, value in trial.grid_values.items() if name not in REPLICATE_OPTIONS)
            trials_by_values[values].append(trial)
    return [_aggregate_trials(dict(values), members) for values, members in trials_by_values.items()]


def get_metric_names(groups: Sequence[TrialGroup]) -> list[str]:
    """Return the names of the metrics that any of `groups` has, with the headline metric first."""
    names = dict.fromkeys(name for group in groups for name in group.metrics)
    validations = (validation for group in groups for validation in group.validations if validation)
    headline_metric = find_headline_metric(names, next(validations, {}))
    return sorted(names, key=lambda name: name != headline_metric)


def compare_groups(groups: Sequence[TrialGroup], metric: str) -> list[Comparison | None]:
    """Compare each of `groups` with the one that has the best `metric`. That one and those without it get None."""
    means = {index: mean for index, group in enumerate(groups) if (mean := group.compute_mean(metric)) is not None}
    comparisons: list[Comparison | None] = [None] * len(groups)
    if not means:
        return comparisons
    best_index = max(means, key=lambda index: METRICS[metric].sign * means[index])
    best_mean = means.pop(best_index)
    best_interval = groups[best_index].intervals.get(metric)
    for index, mean in means.items():
        interval = groups[index].intervals.get(metric)
        is_within_interval = None
        if interval and best_interval:
            is_within_interval = best_interval[0] <= mean <= best_interval[1] or interval[0] <= best_mean <= interval[1]
        comparisons[index] = Comparison(mean - best_mean, is_within_interval)
    return comparisons


def combine_intervals(scores_by_fold: Mapping[int, Sequence[Mapping[str, Any]]], metric: str) -> Interval:
    """Return the interval of the mean of `metric` over all trials, given each trial's value and `<metric>_ci`.

    The seeds of a fold are scored on the same videos, so more seeds do not narrow the interval, and their spread
    widens it. Folds have different videos, so their margins add in quadrature.
    """
    trial_count = sum(map(len, scores_by_fold.values()))
    mean = statistics.mean(scores[metric] for trials in scores_by_fold.values() for scores in trials)
    normal_quantile = statistics.NormalDist().inv_cdf(1 - TAIL_PROBABILITY)
    margins = []
    for bound in (0, 1):
        terms = []
        for trials in scores_by_fold.values():
            terms.append(sum(scores[f"{metric}_ci"][bound] - scores[metric] for scores in trials))
            if len(trials) > 1:
                seed_variance = statistics.variance(scores[metric] for scores in trials)
                terms.append(normal_quantile * math.sqrt(len(trials) * seed_variance))
        margins.append(math.hypot(*terms) / trial_count)
    minimum, maximum = METRICS[metric].bounds
    return max(minimum, mean - margins[0]), min(maximum, mean + margins[1])


def create_table(groups: Sequence[TrialGroup]) -> list[dict[str, Any]]:
    """Return one row for each of `groups`, with the keys of the `--json` output, which table.csv follows."""
    metric_names = get_metric_names(groups)
    comparisons = compare_groups(groups, metric_names[0]) if metric_names else [None] * len(groups)
    rows = []
    for group, comparison in zip(groups, comparisons, strict=True):
        row: dict[str, Any] = {
            "settings": group.name,
            "trials": group.trial_count,
            "scored": max(map(len, group.metrics.values()), default=0),
        }
        for metric in metric_names:
            row[metric] = group.compute_mean(metric)
            row[f"{metric}_deviation"] = group.compute_std(metric)
            row[f"{metric}_ci"] = group.intervals.get(metric)
        row["difference_from_best"] = comparison.difference if comparison else None
        row["is_within_interval"] = comparison.is_within_interval if comparison else None
        row["parameters"] = group.parameter_count
        row["clips_per_second"] = group.clips_per_second
        rows.append(row)
    return rows


def write_report(groups: Sequence[TrialGroup], directory: StoragePath, title: str) -> list[StoragePath]:
    """Write the table of `groups` and, if they have metrics, a plot with `title` to `directory`. Return the files."""
    from kinoray.visualization.plots import encode_figure  # Matplotlib is slow to import.

    rows = [split_intervals(row) for row in create_table(groups)]
    table_path = directory / TABLE_FILE
    write_csv(table_path, list(rows[0]), (row.values() for row in rows))

    metric_names = get_metric_names(groups)
    if not metric_names:
        return [table_path]
    plot_path = directory / PLOT_FILE
    plot_path.write_bytes(encode_figure(plot_groups(groups, metric_names[0], title)))
    return [table_path, plot_path]


def plot_groups(groups: Sequence[TrialGroup], metric: str, title: str) -> Figure:
    """Return a figure with `title` that shows each trial's `metric`, and the statistics of each of `groups`.

    If there are more than MAX_PLOTTED_GROUPS, those with the best means are shown, in their original order.
    """
    from matplotlib.figure import Figure

    from kinoray.visualization.plots import truncate_labels

    metric_format = METRICS[metric]
    scored_groups = [group for group in groups if metric in group.metrics]
    ranked_groups = sorted(
        scored_groups, key=lambda group: -metric_format.sign * statistics.mean(group.metrics[metric])
    )
    plotted_groups = [group for group in scored_groups if group in ranked_groups[:MAX_PLOTTED_GROUPS]]

    figure = Figure(figsize=(9, 1.5 + 0.35 * len(plotted_groups)), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.use_sticky_edges = False  # keeps a margin beside the shaded intervals
    for y, group in enumerate(plotted_groups):
        values = group.metrics[metric]
        axes.errorbar(statistics.mean(values), y, xerr=group.compute_std(metric), fmt="o", color="tab:blue", capsize=4)
        axes.plot(values, [y] * len(values), ".", color="gray", zorder=1)
        if metric in group.intervals:
            low, high = group.intervals[metric]
            axes.barh(y, high - low, height=0.6, left=low, color="tab:blue", alpha=0.15, zorder=0)

    labels = truncate_labels([group.name for group in plotted_groups], MAX_PLOT_LABEL_LENGTH)
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.xaxis.set_major_formatter(f"{{x:{metric_format.format_spec}}}")
    axes.set_xlabel(f"validation {metric_format.title}: mean, standard deviation, trials and 95% interval (shaded)")
    axes.set_title(title, loc="left", parse_math=False)
    axes.grid(axis="x", alpha=0.3)
    return figure


def _aggregate_trials(grid_values: dict[str, Any], trials: Sequence[Trial]) -> TrialGroup:
    summaries = []
    validations = []
    metrics = defaultdict(list)
    scores_by_fold = defaultdict(list)
    for trial in trials:
        summary = trial.read_summary()
        if not summary:
            continue
        summaries.append(summary)
        validation = summary.get("validation", {}).get("last", {})
        validations.append(validation)
        scores_by_fold[trial.config.fold].append(summary["last"] | validation)
        for name, value in summary["last"].items():
            if name != "epoch":
                metrics[name].append(value)

    throughputs = [summary["clips_per_second"] for summary in summaries if summary["clips_per_second"]]
    return TrialGroup(
        grid_values=grid_values,
        trial_count=len(trials),
        metrics=dict(metrics),
        parameter_count=summaries[0]["parameters"] if summaries else None,
        clips_per_second=statistics.mean(throughputs) if throughputs else None,
        intervals={
            name: combine_intervals(scores_by_fold, name)
            for name in metrics
            if all(validation.get(f"{name}_ci") for validation in validations)
        },
        validations=validations,
        notes=list(dict.fromkeys(note for summary in summaries for note in summary.get("notes", []))),
    )
