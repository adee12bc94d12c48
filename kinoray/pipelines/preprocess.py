"""The preprocessing pipeline: list the videos, build their shards, split them, then publish the index and manifest."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from kinoray.annotations.listing import VideoListing, list_videos
from kinoray.console import print_info, print_warning
from kinoray.data.dataset import Dataset, read_manifest
from kinoray.data.descriptors import FINGERPRINT_VERSION, read_descriptors
from kinoray.data.schema import (
    MANIFEST_FILENAME,
    OFFICIAL_LAYOUTS,
    IndexEntry,
    Manifest,
    ShardInfo,
    SplitInfo,
    SplitKind,
    SplitOptions,
    VideoFailure,
)
from kinoray.data.writer import publish_dataset
from kinoray.errors import UserError, format_truncated_list, pluralize, require
from kinoray.hashing import compute_digest
from kinoray.locking import OutputKind, is_output_directory, lock_output_directory
from kinoray.pipelines.builder import BuildResult, build_shards
from kinoray.pipelines.config import (
    PreprocessConfig,
    StorageConfig,
    resolve_annotation_options,
    resolve_split_options,
    resolve_storage_config,
)
from kinoray.pipelines.split_history import create_history_table, read_history
from kinoray.pipelines.split_report import print_split_report
from kinoray.pipelines.splits import SplitCandidate, SplitPlan, SplitResult, assign_splits
from kinoray.storage import StoragePath

MAX_FAILURE_FRACTION = 0.5


def preprocess_videos(config: PreprocessConfig) -> Dataset:
    """Create or update the dataset `config.out` from the videos in `config.source`, and return it.

    Videos that are already stored are not decoded again. Videos that fail are listed in the manifest.

    Raises:
        UserError: If `config` or the annotations are invalid, more than half of the videos fail, or the
            annotations contradict the stored split.
    """
    config.validate()
    source = StoragePath.parse(config.source)
    directory = StoragePath.parse(config.out)
    require(
        not directory.contains(source.uri),
        f"--out {directory} contains the source videos. Set --out to a separate directory.",
    )
    previous_manifest = _read_previous_manifest(directory)
    annotation_options = resolve_annotation_options(config, previous_manifest)
    listing = list_videos(source, exclude=directory, **annotation_options)
    storage_config = resolve_storage_config(config, listing, previous_manifest)
    split_options = resolve_split_options(config, listing, previous_manifest)

    with lock_output_directory(directory, OutputKind.DATASET):
        _print_listing(listing)
        result = build_shards(listing, directory, storage_config, config.stall_seconds)
        require(
            len(result.failures) <= MAX_FAILURE_FRACTION * len(listing.records),
            f"{len(result.failures):,} of {pluralize(len(listing.records), 'video')} failed, so the dataset was not "
            f"published: {_format_video_messages(result.failures)}.",
        )
        # Another job may have published a version before this one took the lock.
        split_manifest = None if config.resplit else _read_previous_manifest(directory)
        videos = _create_split_candidates(listing, result)
        plan = _create_split_plan(listing, split_options, split_manifest)
        inputs_digest = _compute_split_inputs_digest(videos, plan)
        split_result = _read_unchanged_split(directory, split_manifest, inputs_digest) or assign_splits(
            videos, read_history(directory, split_manifest), plan, partial(read_descriptors, directory), result.shards
        )
        split_kind = _get_split_kind(listing, split_manifest)
        split_info = SplitInfo(split_kind, split_options, inputs_digest, split_result.known_scene_classes)

        entries = _create_index_entries(videos, split_result, listing.classes, result)
        manifest = _create_manifest(entries, listing, result, storage_config, annotation_options, split_info)
        unused_ids = [video.id for video in videos if "unused" in video.source_splits]
        print_split_report(entries, manifest, plan, unused_ids)
        publish_dataset(directory, manifest, entries, create_history_table(split_result.history))

    if result.failures:
        print_warning(f"{pluralize(len(result.failures), 'video')} failed: {_format_video_messages(result.failures)}.")
    warnings = {entry.id: entry.warning for entry in entries if entry.warning}
    if warnings:
        print_warning(f"{pluralize(len(warnings), 'video')} stored with warnings: {_format_video_messages(warnings)}.")
    return Dataset(directory)


def _read_previous_manifest(directory: StoragePath) -> Manifest | None:
    if is_output_directory(directory, OutputKind.DATASET) and (directory / MANIFEST_FILENAME).is_file():
        return read_manifest(directory)
    return None


def _print_listing(listing: VideoListing) -> None:
    print_info(f"Found {pluralize(len(listing.records), 'video')} in {listing.source}, with {listing.description}.")
    for note in listing.notes:
        print_info(note)
    for warning in listing.warnings:
        print_warning(warning)


def _format_video_messages(messages: Mapping[str, str]) -> str:
    return format_truncated_list([f"{video_id} ({message})" for video_id, message in messages.items()])


def _create_split_candidates(listing: VideoListing, result: BuildResult) -> list[SplitCandidate]:
    """Return the videos of `listing` that did not fail in `result`."""
    return [
        SplitCandidate(
            id=record.id,
            labels=record.labels,
            source_splits=("unlabelled",) if record.is_unlabeled else record.splits,
            group_values=record.group_values,
            rgb=result.rgb[record.id].location,
            size_bytes=record.entry.size_bytes,
        )
        for record in listing.records
        if record.id not in result.failures
    ]


def _create_split_plan(listing: VideoListing, options: SplitOptions, previous: Manifest | None) -> SplitPlan:
    """Return the plan for `listing`, which continues the split of the `previous` version if there is one."""
    source_splits = listing.held_out_splits
    if listing.fold_count > 1:
        source_splits.add("val")
    fold_count = previous.fold_count if previous else options.num_folds
    return SplitPlan(
        options=options,
        fold_count=listing.fold_count if "val" in source_splits else fold_count,
        source_splits=sorted(source_splits),
        known_scene_classes=previous.split.known_scene_classes if previous and previous.split else [],
    )


def _get_split_kind(listing: VideoListing, previous: Manifest | None) -> SplitKind:
    if listing.held_out_splits:
        return "official" if listing.layout in OFFICIAL_LAYOUTS else "user"
    # The videos keep the splits that an earlier source gave them.
    return "user" if previous and previous.split and previous.split_kind != "automatic" else "automatic"


def _compute_split_inputs_digest(videos: Sequence[SplitCandidate], plan: SplitPlan) -> str:
    inputs = [(video.id, video.labels, video.source_splits, video.group_values, video.rgb.checksum) for video in videos]
    return compute_digest(FINGERPRINT_VERSION, asdict(plan.options), plan.fold_count, plan.source_splits, inputs)


def _read_unchanged_split(directory: StoragePath, previous: Manifest | None, inputs_digest: str) -> SplitResult | None:
    """Return the groups and splits of the `previous` version in `directory`, if it has the same `inputs_digest`."""
    if previous is None or previous.split is None or previous.split.inputs_digest != inputs_digest:
        return None
    try:
        index = Dataset(directory, previous.digest).index
    except UserError:  # This job is rebuilding the index.
        return None
    return SplitResult(
        splits=[tuple(splits) for splits in index["splits"].to_pylist()],
        groups=index["group"].to_pylist(),
        split_groups=index["split_group"].to_pylist(),
        duplicate_sets=index["duplicate_set"].to_pylist(),
        known_scene_classes=previous.split.known_scene_classes,
        history=read_history(directory, previous),
    )


def _create_index_entries(
    videos: Sequence[SplitCandidate], split_result: SplitResult, classes: Sequence[str], result: BuildResult
) -> list[IndexEntry]:
    """Return an entry for each of `videos`, with its splits from `split_result` and its streams from `result`."""
    class_indices = {name: index for index, name in enumerate(classes)}
    entries = []
    for video_index, video in enumerate(videos):
        rgb = result.rgb[video.id]
        flow = result.flow.get(video.id)
        gaze = result.gaze.get(video.id)
        warnings = [rgb.metadata.warning, gaze.metadata.warning if gaze else None]
        entries.append(
            IndexEntry(
                id=video.id,
                labels=[class_indices[label] for label in video.labels],
                splits=list(split_result.splits[video_index]),
                frame_count=rgb.metadata.frame_count,
                width=rgb.metadata.width,
                height=rgb.metadata.height,
                fps=rgb.metadata.fps,
                warning="; ".join(filter(None, warnings)) or None,
                rgb=rgb.location,
                flow=flow.location if flow else None,
                gaze=gaze.location if gaze else None,
                fixation_runs=gaze.metadata.fixation_runs if gaze else None,
                group=split_result.groups[video_index],
                split_group=split_result.split_groups[video_index],
                duplicate_set=split_result.duplicate_sets[video_index],
            )
        )
    return entries


def _create_manifest(
    entries: Sequence[IndexEntry],
    listing: VideoListing,
    result: BuildResult,
    storage_config: StorageConfig,
    annotation_options: dict[str, Any],
    split_info: SplitInfo,
) -> Manifest:
    """Return the manifest of the dataset whose index is `entries`. Of the shards of `result`, it lists those in use."""
    shard_names = sorted({location.shard for entry in entries for location in entry.locations.values()})
    failures = result.failures | dict.fromkeys(listing.missing_ids, "it is listed, but the file does not exist")
    return Manifest(
        digest=_compute_dataset_digest(entries, listing.classes, storage_config),
        source=listing.source.uri,
        annotation_options=annotation_options,
        frame_config=storage_config.frame_config,
        sampling=storage_config.sampling,
        num_segments=storage_config.num_segments,
        classes=listing.classes,
        fold_count=len(entries[0].splits),
        shards={name: ShardInfo(result.shards[name].size_bytes, result.shards[name].sha256) for name in shard_names},
        failures=[VideoFailure(video_id, reason) for video_id, reason in failures.items()],
        split=split_info,
    )


def _compute_dataset_digest(entries: Sequence[IndexEntry], classes: list[str], storage_config: StorageConfig) -> str:
    """The inputs are part of the dataset format, because runs and models refer to a dataset version by its digest."""
    options = (asdict(storage_config.frame_config), storage_config.sampling, storage_config.num_segments)
    videos = []
    for entry in entries:
        checksums = [location.checksum for location in entry.locations.values()]
        videos.append((entry.id, entry.labels, entry.splits, entry.frame_count, checksums))
    return compute_digest(options, classes, videos)
