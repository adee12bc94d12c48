"""`kinoray inspect`: show what a dataset contains."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kinoray.config.options import CommandConfig, option
from kinoray.config.parser import parse_options
from kinoray.console import format_size, print_info, print_json, print_table, print_text, track_progress
from kinoray.data.dataset import Dataset
from kinoray.data.schema import HELD_OUT_SPLITS, KNOWN_SCENES_NOTE, SHARDS_DIRECTORY, SPLITS, STREAMS, Manifest
from kinoray.errors import format_truncated_list, pluralize, require
from kinoray.storage import StoragePath

MAX_LISTED_ROWS = 40
MAX_LISTED_SHARDS = 100

_VideoRow = dict[str, Any]  # an item of "videos" in the JSON output


@dataclass(frozen=True, kw_only=True)
class InspectConfig(CommandConfig):
    """Show a dataset's classes, splits, groups, duplicates, video lengths, size and failed videos."""

    dataset: str = option("data/shards", "Dataset directory: the --out of `kinoray preprocess`.", positional=True)
    fold: int = option(1, "Which of the dataset's folds to show.", ge=1)
    sheet: str | None = option(
        None,
        "Write a contact sheet to this PNG file: training clips, flow and gaze, as a model receives them.",
        metavar="FILE",
    )
    verify: bool = option(False, "Read every shard and compare it with its checksum.")
    json: bool = option(False, "Print the full description, including every video, as JSON.")

    def validate(self) -> None:
        super().validate()
        if self.sheet:
            require(self.sheet.lower().endswith(".png"), f"--sheet must end in .png, not {self.sheet}.")


def run_inspect(arguments: list[str]) -> None:
    """Run the command with the command-line `arguments` that follow its name."""
    config = parse_options(InspectConfig, "inspect", arguments)
    dataset = Dataset(config.dataset)
    videos = _get_video_rows(dataset, config.fold)
    if config.json:
        print_json(_describe_dataset(dataset, videos))
    else:
        _print_class_table(dataset.manifest.classes, videos)
        _print_properties(dataset, videos)
        copies = [(first_id, format_truncated_list(other_ids)) for first_id, *other_ids in dataset.get_duplicate_sets()]
        _print_video_messages("with duplicates", copies)
        _print_video_messages("with warnings", [(row["id"], row["warning"]) for row in videos if row["warning"]])
        _print_video_messages("failed", [(failure.id, failure.reason) for failure in dataset.manifest.failures])
    if config.verify:
        _verify_shards(dataset)
    if config.sheet:
        from kinoray.visualization.plots import plot_contact_sheet  # Matplotlib is slow to import.

        StoragePath.parse(config.sheet).write_bytes(plot_contact_sheet(dataset))
        print_info(f"Wrote a contact sheet of training clips to {config.sheet}.")


def _get_video_rows(dataset: Dataset, fold: int) -> list[_VideoRow]:
    """Return the rows of the index, with class names as labels, the split in `fold`, and no shard locations."""
    dataset.check_fold(fold)
    rows = dataset.index.drop_columns(list(STREAMS)).to_pylist()
    for row in rows:
        row["labels"] = [dataset.manifest.classes[label] for label in row["labels"]]
        row["split"] = row["splits"][fold - 1]
        row.setdefault("group", None)  # Format version 1 has no groups.
    return rows


def _describe_dataset(dataset: Dataset, videos: list[_VideoRow]) -> dict[str, Any]:
    description = dataset.manifest.to_json()
    del description["shards"]
    gaze_counts = dataset.count_gaze_frames()
    return description | {
        "frames_with_fixations": gaze_counts.with_fixations,
        "frames_without_fixations": gaze_counts.without_fixations,
        "size_bytes": dataset.manifest.size_bytes,
        "duplicates": dataset.get_duplicate_sets(),
        "videos": videos,
    }


def _print_class_table(classes: Sequence[str], videos: Sequence[_VideoRow]) -> None:
    split_counts = Counter(video["split"] for video in videos)
    class_counts = Counter((label, video["split"]) for video in videos for label in video["labels"])
    splits = [split for split in SPLITS if split_counts[split]]
    listed_classes = classes
    if len(classes) > MAX_LISTED_ROWS:
        nonempty_classes = [name for name in classes if any(class_counts[name, split] for split in splits)]
        listed_classes = nonempty_classes[:MAX_LISTED_ROWS]

    rows: list[list[object]] = [[name, *(class_counts[name, split] for split in splits)] for name in listed_classes]
    if len(listed_classes) < len(classes):
        rows.append([f"… {len(classes) - len(listed_classes):,} more"])
    rows.append(["all videos", *(split_counts[split] for split in splits)])
    print_table(["class" if listed_classes else "", *splits], rows)


def _print_properties(dataset: Dataset, videos: Sequence[_VideoRow]) -> None:
    manifest = dataset.manifest
    source = str(StoragePath(manifest.source))
    if manifest.fold_count > 1:
        source += f" ({manifest.fold_count} folds)"
    lengths = [video["frames"] for video in videos]
    size_counts = Counter(f"{video['width']}×{video['height']}" for video in videos)
    gaze_counts = dataset.count_gaze_frames()

    properties = {
        "Source": source,
        **_describe_split(dataset, videos),
        "Lengths": f"{min(lengths):,} to {max(lengths):,} frames, median {statistics.median_low(lengths):,}",
        "Sizes": format_truncated_list([f"{size} ({count:,})" for size, count in size_counts.most_common()]),
        "Frames": _describe_stored_frames(manifest),
        "Flow": manifest.frame_config.flow,
    }
    if any(gaze_counts):
        fixated_frames = pluralize(gaze_counts.with_fixations, "frame")
        properties["Gaze"] = f"{fixated_frames} with fixations, {gaze_counts.without_fixations:,} without"
    properties["Stored"] = f"{format_size(manifest.size_bytes)} in {pluralize(len(manifest.shards), 'shard')}"
    properties["Digest"] = manifest.digest
    print_text()
    for name, value in properties.items():
        print_text(f"{name:<9}{value}")


def _describe_split(dataset: Dataset, videos: Sequence[_VideoRow]) -> dict[str, str]:
    """Return the properties that say where the split comes from, and what its sides have in common."""
    manifest = dataset.manifest
    if manifest.split is None:
        return {"Groups": f"not stored. Add them with: {dataset.format_preprocess_command(dataset.directory)}"}
    origins = {
        "automatic": f"automatic, with seed {manifest.split_options.split_seed}",
        "user": "from the source",
        "official": "official",
    }
    group_sizes = Counter(video["group"] for video in videos)
    properties = {
        "Split": origins[manifest.split_kind],
        "Groups": f"{len(group_sizes):,}, the largest with {pluralize(max(group_sizes.values()), 'video')}",
    }
    if manifest.has_known_scenes_only:
        properties["Split"] += f". {KNOWN_SCENES_NOTE}"

    train_groups = {video["group"] for video in videos if video["split"] == "train"}
    shared_counts = []
    for split in HELD_OUT_SPLITS:
        if is_shared := [video["group"] in train_groups for video in videos if video["split"] == split]:
            shared_counts.append(f"{sum(is_shared):,} of {len(is_shared):,} {split}")
    if shared_counts:
        properties["Shared"] = f"{' and '.join(shared_counts)} videos are in a group with a training video"
    return properties


def _describe_stored_frames(manifest: Manifest) -> str:
    description = "all"
    if not manifest.has_all_frames:
        description = f"for {manifest.sampling} sampling with {manifest.num_segments} segments"
    if manifest.frame_config.fps:
        description += f", at {manifest.frame_config.fps:g} fps"
    return description


def _print_video_messages(status: str, messages: Sequence[tuple[str, str]]) -> None:
    """Print the first of `messages`, which are pairs of a video id and a text, under a heading with `status`."""
    if not messages:
        return
    hint = " (--json lists all)" if len(messages) > MAX_LISTED_ROWS else ""
    print_text(f"\n{pluralize(len(messages), 'video')} {status}{hint}:")
    for video_id, message in messages[:MAX_LISTED_ROWS]:
        print_text(f"  {video_id}: {message}")


def _verify_shards(dataset: Dataset) -> None:
    shards = dataset.manifest.shards
    corrupt_paths = []
    with track_progress("Verifying", len(shards), "shards") as update_progress:
        for verified_count, shard in enumerate(shards, 1):
            if not dataset.is_shard_intact(shard):
                corrupt_paths.append(dataset.directory / SHARDS_DIRECTORY / shard)
            update_progress(verified_count)
    require(
        not corrupt_paths,
        f"Corrupt or missing shards: {format_truncated_list(corrupt_paths, MAX_LISTED_SHARDS)}. "
        f"Delete those that exist, then rebuild them with:\n  {dataset.format_preprocess_command(dataset.directory)}",
    )
    print_info(f"Verified the checksums of {pluralize(len(shards), 'shard')}.")
