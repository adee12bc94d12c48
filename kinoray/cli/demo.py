"""`kinoray demo`: preprocess videos, train TSM with and without the temporal shift, and compare the two runs."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kinoray.config.options import CommandConfig, option
from kinoray.config.parser import parse_options
from kinoray.console import format_command, print_info, print_json, print_table, print_text
from kinoray.hashing import compute_digest
from kinoray.loading import open_model
from kinoray.models.registry import get_family
from kinoray.storage import StoragePath
from kinoray.tasks.metric_formats import format_score

if TYPE_CHECKING:
    from kinoray.training.run import TrainSummary

RENDERED_VIDEO_DIRECTORY = Path("data/demo/videos")

# Overrides of the `small` preset. The rendered videos are easy enough for a tiny network that trains from scratch,
# so the demo downloads no weights.
FROM_SCRATCH_OPTIONS: dict[str, Any] = {
    "arch": "resnet10t",
    "weights": "none",
    "frozen_stages": None,
    "crop_size": 48,
    "optimizer": "adamw",
    "lr": 0.001,
    "epochs": 8,
    "eval_freq": 1,
    # The network has only four blocks, so each one must shift more channels.
    "shift_place": "block",
    "shift_div": 4,
}


@dataclass(frozen=True, kw_only=True)
class DemoConfig(CommandConfig):
    """Preprocess videos, train TSM with and without the temporal shift, and compare the two runs.

    The outputs go to data/demo and runs.
    """

    videos: str | None = option(
        None,
        "Directory with one subdirectory of videos per class, to fine-tune ImageNet weights on.",
        positional=True,
        default_hint="render synthetic videos and train from scratch",
    )
    json: bool = option(False, "Print the summaries of the two runs as JSON.")


def run_demo(arguments: list[str]) -> None:
    """Run `kinoray demo` with `arguments`."""
    config = parse_options(DemoConfig, "demo", arguments)
    if config.videos:
        summaries = _train_both_variants(config.videos, {})
    else:
        _render_videos_once()
        summaries = _train_both_variants(str(RENDERED_VIDEO_DIRECTORY), FROM_SCRATCH_OPTIONS)

    if config.json:
        print_json({variant.replace(" ", "_"): summary.to_json() for variant, summary in summaries.items()})
        return
    _print_comparison(summaries)
    if not config.videos:
        print_text("\nThe four classes differ only in motion, so without the shift the network scores at chance (25%).")
    print_text(f"\nCompare the two runs in MLflow with: {format_command('ui')}")


def _render_videos_once() -> None:
    from kinoray.video.synthetic import render_videos

    if RENDERED_VIDEO_DIRECTORY.exists():
        return
    print_info(f"Rendering videos into {RENDERED_VIDEO_DIRECTORY}.")
    RENDERED_VIDEO_DIRECTORY.parent.mkdir(parents=True, exist_ok=True)
    # The directory is renamed when it is complete, so that an interrupt leaves no partial set of videos.
    with tempfile.TemporaryDirectory(dir=RENDERED_VIDEO_DIRECTORY.parent) as temporary_directory:
        temporary_path = Path(temporary_directory, "videos")
        render_videos(temporary_path, {"train": 32, "val": 16})
        temporary_path.rename(RENDERED_VIDEO_DIRECTORY)


def _train_both_variants(source: str, preset_overrides: Mapping[str, Any]) -> dict[str, TrainSummary]:
    """Preprocess the videos in `source`, train with and without the shift, and return the summaries by variant."""
    from kinoray.cluster.session import open_ray_session
    from kinoray.pipelines.preprocess import PreprocessConfig, preprocess_videos
    from kinoray.training.run import train_model

    family = get_family("tsm")
    dataset_directory = f"data/demo/shards-{compute_digest(StoragePath.parse(source).uri)[:8]}"
    summaries = {}
    with open_ray_session():  # The three jobs share one Ray session.
        preprocess_videos(PreprocessConfig(source=source, out=dataset_directory))
        for variant, shift in (("with shift", True), ("without shift", False)):
            print_info(f"\n{variant.capitalize()}:")
            options = {**preset_overrides, "data": dataset_directory, "shift": shift, "name": f"demo {variant}"}
            summaries[variant] = train_model(family, replace(family.presets["small"], **options), open_model)
    return summaries


def _print_comparison(summaries: Mapping[str, TrainSummary]) -> None:
    rows = []
    for variant, summary in summaries.items():
        scores = summary.last | summary.validation["last"]
        accuracy = format_score("top1", scores) if "top1" in scores else "no validation videos"
        rows.append((variant, StoragePath(summary.run), accuracy))
    print_text()
    print_table(["", "run", "validation top-1"], rows, text_columns=2)
    for note in dict.fromkeys(note for summary in summaries.values() for note in summary.notes):
        print_text(note)
