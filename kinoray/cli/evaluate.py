"""`kinoray evaluate`, which evaluates models on a dataset, and `kinoray score`, which scores saliency map files."""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

from kinoray.config.parser import parse_options
from kinoray.console import print_info, print_json, print_table, print_text, print_warning
from kinoray.data.dataset import Dataset
from kinoray.errors import pluralize
from kinoray.inference.evaluation.config import EvaluateConfig, ScoreConfig
from kinoray.inference.evaluation.results import (
    REVIEW_FILENAME,
    ClassificationResult,
    SaliencyResult,
    check_results_directory,
)
from kinoray.loading import open_model
from kinoray.storage import StoragePath
from kinoray.tasks.metric_formats import (
    CLASSIFICATION_METRICS,
    SALIENCY_METRICS,
    UNSHARED_NOTE,
    format_baseline,
    format_sample_size,
)

# The flags of `kinoray evaluate` that come from the published TSM code.
ALIASES = {"--dense-sample": "--sampling dense", "--twice-sample": "--sampling twice"}

MAX_PRINTED_CLASSES = 30
MAX_PRINTED_VIDEOS = 30


def run_evaluate(arguments: list[str]) -> None:
    """Run `kinoray evaluate` with the command-line `arguments`."""
    config = parse_options(EvaluateConfig, "evaluate", arguments, ALIASES)
    if config.out:
        check_results_directory(StoragePath.parse(config.out))
    dataset = Dataset(config.data)
    models = [open_model(location) for location in config.models]
    # This imports torch, which takes seconds, so it comes after the arguments and paths have been checked.
    from kinoray.inference.evaluation.job import evaluate_models, save_evaluation

    evaluation = evaluate_models(config, models, dataset)
    # The results are printed first, so that a failure to save them does not lose them.
    _print_result(evaluation.result, config.split, as_json=config.json)
    save_evaluation(config, evaluation, dataset)
    if config.json:
        return
    if config.out:
        print_text(f"Wrote the detailed results to {config.out}.")
    if isinstance(evaluation.result, ClassificationResult):
        subject = REVIEW_FILENAME if config.out else f"With --out DIRECTORY, {REVIEW_FILENAME}"
        print_text(f"{subject} ranks the videos by how likely their label is wrong.")


def run_score(arguments: list[str]) -> None:
    """Run `kinoray score` with the command-line `arguments`."""
    config = parse_options(ScoreConfig, "score", arguments)
    if config.out:
        check_results_directory(StoragePath.parse(config.out))
    from kinoray.inference.evaluation.map_scoring import score_map_directories  # imports OpenCV and PyAV

    result = score_map_directories(config)
    if config.out:
        result.write_files(StoragePath.parse(config.out))
    _print_result(result, config.split, as_json=config.json)
    if config.out and not config.json:
        print_text(f"Wrote the detailed results to {config.out}.")


def _print_result(result: ClassificationResult | SaliencyResult, split: str | None, *, as_json: bool) -> None:
    """Print the details, then the scores, and then the notes that qualify them. With `as_json`, notes go to stderr."""
    summary = result.summary
    if summary.get("flat_maps"):
        print_warning(
            f"Found {pluralize(summary['flat_maps'], 'constant map')} among the predictions. "
            "Only AUC-J and KLD are defined for a constant map."
        )
    if as_json:
        print_json(result.to_json())
    elif isinstance(result, SaliencyResult):
        _print_saliency_scores(summary)
    else:
        _print_class_table(result.class_records)
        print_text()
        _print_classification_scores(summary, f"{split}: {format_sample_size(summary)}", len(result.class_records))
    print_note = print_info if as_json else print_text
    for note in summary["notes"]:
        print_note(note)


def _print_class_table(class_records: Sequence[Mapping[str, Any]]) -> None:
    records = sorted((record for record in class_records if record["videos"]), key=itemgetter("f1"), reverse=True)
    if len(records) > MAX_PRINTED_CLASSES:
        print_text(f"The {MAX_PRINTED_CLASSES} of {len(records):,} classes with the lowest F1:")
    rows = []
    for record in records[-MAX_PRINTED_CLASSES:]:
        values = ["" if record[key] is None else f"{record[key]:.1%}" for key in ("precision", "recall", "f1")]
        rows.append([record["name"], f"{record['videos']:,}", *values, record["mistaken_for"] or ""])
    print_table(["class", "videos", "precision", "recall", "F1", "most confused with"], rows)


def _print_classification_scores(summary: Mapping[str, Any], heading: str, class_count: int) -> None:
    """Print `heading` and one line for each metric. A table would wrap the baseline in a narrow terminal."""

    def print_metric(name: str, scores: Mapping[str, Any], remark: str = "") -> None:
        metric = CLASSIFICATION_METRICS[name]
        interval = f"({metric.format_interval(scores[f'{name}_ci'])})"
        print_text(f"  {metric.title:<20}{metric.format_value(scores[name]):>6}  {interval:<18} {remark}".rstrip())

    remarks = {"top1": format_baseline(summary["majority_baseline"])}
    if summary["missing_classes"]:
        remarks["mean_class"] = f"over {class_count - summary['missing_classes']:,} of {class_count:,} classes"
    print_text(f"{heading}, with 95% intervals")
    for name in CLASSIFICATION_METRICS:
        if summary[name] is not None and (name != "top5" or class_count > 5):
            print_metric(name, summary, remarks.get(name, ""))
        if name == "top1" and summary["unshared"]:
            print_metric(name, summary["unshared"], f"on {pluralize(summary['unshared']['videos'], 'unshared video')}")
    print_text()
    if summary["unshared"]:
        print_text(UNSHARED_NOTE)


def _print_saliency_scores(summary: Mapping[str, Any]) -> None:
    videos = summary["per_video"]
    if len(videos) > MAX_PRINTED_VIDEOS:
        print_text(f"The {MAX_PRINTED_VIDEOS} of {len(videos):,} videos with the lowest CC (--out lists all):")
        videos = sorted(videos, key=lambda video: video["cc"] or 0)[:MAX_PRINTED_VIDEOS]
    rows = [_format_saliency_row(video["video"], video["frames"], video) for video in videos]
    rows.append([])
    rows += _format_mean_rows("all frames", summary)
    if summary["unshared"]:
        rows += _format_mean_rows(pluralize(summary["unshared"]["videos"], "unshared video"), summary["unshared"])
    rows.append(_format_saliency_row("center prior", summary["frames"], summary["centre_gaussian"]))
    print_table(["video", "frames", *(metric.title for metric in SALIENCY_METRICS.values())], rows)

    print_text("\nHigher is better, except for KLD. The center prior is a baseline: a fixed Gaussian for every frame.")
    if summary["frames_without_fixations"]:
        print_text(f"Skipped {pluralize(summary['frames_without_fixations'], 'frame')} without fixations.")
    if summary["unshared"]:
        print_text(UNSHARED_NOTE)


def _format_mean_rows(name: str, scores: Mapping[str, Any]) -> list[list[str]]:
    """Return the row of the means in `scores`, and if they have intervals, a row for each bound."""
    rows = [_format_saliency_row(name, scores["frames"], scores)]
    intervals = {key: scores[f"{key}_ci"] for key in SALIENCY_METRICS if scores[f"{key}_ci"]}
    if intervals:
        for index, label in enumerate(["  95% low", "  95% high"]):
            rows.append(_format_saliency_row(label, None, {key: bounds[index] for key, bounds in intervals.items()}))
    return rows


def _format_saliency_row(name: str, frame_count: int | None, values: Mapping[str, Any]) -> list[str]:
    cells = [
        "" if values.get(key) is None else metric.format_value(values[key]) for key, metric in SALIENCY_METRICS.items()
    ]
    return [name, "" if frame_count is None else f"{frame_count:,}", *cells]
