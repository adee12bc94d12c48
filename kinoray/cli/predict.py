"""`kinoray predict`: class scores, timelines or saliency maps for videos."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from kinoray.config.parser import parse_options
from kinoray.console import print_json, print_table, print_text, print_warning
from kinoray.errors import format_truncated_list, pluralize, require
from kinoray.inference.prediction.config import PredictConfig
from kinoray.inference.prediction.inputs import list_inputs
from kinoray.inference.prediction.results import (
    ClassificationOutput,
    SaliencyOutput,
    TimelineOutput,
    TimelineSpan,
    VideoResult,
)
from kinoray.loading import open_model
from kinoray.storage import StoragePath

MAX_PRINTED_VIDEOS = 20  # if there are more and a table is written, none is printed
MAX_PRINTED_SPANS = 20
MAX_PRINTED_CLASSES = 5
MAX_LISTED_FAILURES = 100
SCORE_BAR_WIDTH = 20


def run_predict(arguments: list[str]) -> None:
    """Run `kinoray predict` with the command-line `arguments`. Unreadable videos are reported after all others."""
    config = parse_options(PredictConfig, "predict", arguments)
    inputs = list_inputs(config.inputs, config.get_output_directory())
    model = open_model(config.model)
    # This imports torch, which takes seconds, so it comes after the arguments and paths have been checked.
    from kinoray.inference.prediction.job import PredictJob

    job = PredictJob(config, model, inputs)
    prints_results = config.json or job.table_path is None or len(inputs) <= MAX_PRINTED_VIDEOS
    printed_results = []
    failures = []
    with closing(job.run()) as results:
        for result in results:
            if result.warning:
                print_warning(f"{result.video}: {result.warning}.")
            if result.error:
                failures.append(f"{result.video} ({result.error})")
            elif prints_results:
                printed_results.append(replace(result, embeddings=()))  # they are large, and are never printed

    if config.json:
        print_json([result.to_json() for result in printed_results])
    else:
        for result in printed_results:
            _print_result(result)
        if job.table_path:
            print_text(f"Wrote the results for {pluralize(len(inputs) - len(failures), 'video')} to {job.table_path}.")
        if job.embeddings_path:
            print_text(f"Wrote the embeddings to {job.embeddings_path}.")
    require(
        not failures,
        f"Cannot read {pluralize(len(failures), 'video')}: {format_truncated_list(failures, MAX_LISTED_FAILURES)}.",
    )


def _print_result(result: VideoResult) -> None:
    print_text(result.video)
    match result.output:
        case ClassificationOutput() as output:
            _print_top_classes(output.scores)
            _print_path("Grad-CAM", output.explanation_path)
        case TimelineOutput() as output:
            _print_spans(output.spans)
            _print_path("Timeline plot", output.plot_path)
            _print_path("Captioned video", output.captions_path)
        case SaliencyOutput() as output:
            print_text(f"  {pluralize(output.frame_count, 'map')} in {output.map_directory}")
            _print_path("Overlay video", output.overlay_path)


def _print_top_classes(scores: dict[str, float]) -> None:
    top_classes = sorted(scores, key=lambda name: -scores[name])[:MAX_PRINTED_CLASSES]
    for name in top_classes:
        bar = "█" * round(scores[name] * SCORE_BAR_WIDTH)
        print_text(f"  {scores[name]:6.1%}  {bar:{SCORE_BAR_WIDTH}}  {name}")


def _print_spans(spans: Sequence[TimelineSpan]) -> None:
    if not spans:
        return
    rows = [
        [f"  {span.label}", _format_time(span.start_seconds), _format_time(span.end_seconds), f"{span.score:.1%}"]
        for span in spans[:MAX_PRINTED_SPANS]
    ]
    if len(spans) > MAX_PRINTED_SPANS:
        rows.append([f"  … {len(spans) - MAX_PRINTED_SPANS:,} more"])
    print_table(["  label", "start", "end", "score"], rows)


def _print_path(description: str, path: StoragePath | None) -> None:
    if path:
        print_text(f"  {description}: {path}")


def _format_time(seconds: float) -> str:
    """Return `seconds` as minutes and seconds with one decimal, such as "1:05.3"."""
    minutes, tenths = divmod(round(seconds * 10), 600)
    return f"{minutes}:{tenths / 10:04.1f}"
