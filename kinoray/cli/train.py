"""`kinoray train <family>`: train a model of any registered family."""

from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from kinoray.config.train import TrainConfig
from kinoray.console import format_command, print_json, print_table, print_text
from kinoray.errors import pluralize
from kinoray.loading import open_model
from kinoray.models.registry import get_family
from kinoray.storage import StoragePath
from kinoray.tasks.metric_formats import (
    METRICS,
    UNSHARED_NOTE,
    find_headline_metric,
    format_baseline,
    format_sample_size,
    format_score,
)
from kinoray.training.command_line import (
    check_model_buildable,
    format_run_name,
    resolve_train_config,
    warn_unused_options,
)

if TYPE_CHECKING:
    from kinoray.training.run import TrainSummary


def run_train(arguments: list[str]) -> None:
    """Run `kinoray train`. The first of `arguments` is the name of the model family."""
    family = get_family(arguments[0])
    config = resolve_train_config(family, arguments[1:])
    warn_unused_options(family, [config])
    if config.dry_run:
        check_model_buildable(family, config)
        _print_config(config)
        return

    # This imports torch, which takes seconds. --help and argument errors do not wait for it.
    from kinoray.training.run import train_model

    config = replace(config, name=config.name or format_run_name(family, config))
    summary = train_model(family, config, open_model)
    if config.json:
        print_json(summary.to_json())
    else:
        _print_summary(summary, config)


def _print_config(config: TrainConfig) -> None:
    values = asdict(config)
    if config.json:
        print_json(values)
    else:
        print_table(["option", "value"], values.items(), text_columns=2)


def _print_summary(summary: TrainSummary, config: TrainConfig) -> None:
    run_directory = StoragePath(summary.run)
    next_commands = [format_command("predict", run_directory, "VIDEO"), format_command("ui")]
    metric_name = find_headline_metric(summary.best.keys() & summary.last.keys(), summary.validation["last"])
    if metric_name is None:
        print_text(f"Trained {run_directory}. The dataset has no validation videos, so the model was not evaluated.")
    else:
        _print_validation(summary, metric_name)
        next_commands.insert(0, format_command("evaluate", run_directory, "--data", config.data))
    print_text("Next: " + "\n      ".join(next_commands))


def _print_validation(summary: TrainSummary, metric_name: str) -> None:
    """Print `metric_name`, and for a classifier also top-1, of the best and the last model, and then any notes."""
    # The summary of an epoch that kinoray 0.2.0 validated is empty.
    best: dict[str, Any] = summary.best | summary.validation["best"]
    last: dict[str, Any] = summary.last | summary.validation["last"]
    models = {f"best model, selected on these videos (epoch {best['epoch']})": best}
    if last["epoch"] != best["epoch"]:
        models[f"last model (epoch {last['epoch']})"] = last

    for name in dict.fromkeys([metric_name, "top1"]):
        if name not in last:
            continue
        heading = f"Validation {METRICS[name].title}"
        if "videos" in last:
            heading += f" on {format_sample_size(last)}"
        if name == "top1" and "majority_baseline" in last:
            heading += f" ({format_baseline(last['majority_baseline'])})"
        print_text(f"{heading}:")
        for description, scores in models.items():
            print_text(f"  {format_score(name, scores)} for the {description}")
            unshared = scores.get("unshared")
            if unshared and unshared.get(name) is not None:
                print_text(f"    {format_score(name, unshared)} on {pluralize(unshared['videos'], 'unshared video')}")

    if summary.stopped_early:
        print_text(f"Training stopped early, after epoch {last['epoch']}.")
    if best.get("unshared"):
        print_text(UNSHARED_NOTE)
    for note in [*best.get("notes", []), *summary.notes]:
        print_text(note)
