"""`kinoray preprocess`: create a dataset from a directory of videos."""

from collections import Counter
from dataclasses import asdict

from kinoray.config.parser import parse_options
from kinoray.console import format_command, format_size, print_json, print_text
from kinoray.data.dataset import Dataset
from kinoray.errors import pluralize
from kinoray.pipelines.config import PreprocessConfig
from kinoray.pipelines.preprocess import preprocess_videos


def run_preprocess(arguments: list[str]) -> None:
    """Run the command with the command-line `arguments` that follow its name."""
    config = parse_options(PreprocessConfig, "preprocess", arguments)
    dataset = preprocess_videos(config)
    split_counts = Counter(splits[0] for splits in dataset.index["splits"].to_pylist())
    if config.json:
        _print_json_summary(dataset, split_counts)
    else:
        _print_summary(dataset, split_counts)


def _print_json_summary(dataset: Dataset, split_counts: Counter[str]) -> None:
    manifest = dataset.manifest
    print_json(
        {
            "dataset": dataset.directory.uri,
            "digest": manifest.digest,
            "classes": manifest.classes,
            "videos": len(dataset),
            "splits": split_counts,
            "failures": [asdict(failure) for failure in manifest.failures],
        }
    )


def _print_summary(dataset: Dataset, split_counts: Counter[str]) -> None:
    manifest = dataset.manifest
    gaze_counts = dataset.count_gaze_frames()
    if gaze_counts.with_fixations:
        annotations = f"with gaze on {pluralize(gaze_counts.with_fixations, 'frame')}"
        family = "saliency"
    else:
        annotations = f"in {pluralize(len(manifest.classes), 'class')}"
        family = "tsm"
    splits = ", ".join(f"{count:,} {split}" for split, count in split_counts.most_common())
    print_text(
        f"{dataset.directory} contains {pluralize(len(dataset), 'video')} ({splits}) {annotations}: "
        f"{format_size(manifest.size_bytes)}."
    )
    if gaze_counts.without_fixations:
        frames = pluralize(gaze_counts.without_fixations, "frame")
        print_text(f"Excluded from training and evaluation: {frames} without a fixation.")
    if manifest.failures:
        command = format_command("inspect", dataset.directory)
        print_text(f"{pluralize(len(manifest.failures), 'video')} could not be stored. For the reasons, run: {command}")
    if "train" in split_counts:
        print_text(f"Next: {format_command('train', family, '--data', dataset.directory)}")
