"""Combines a source directory and its annotations into the list of videos to store, each of them once."""

import unicodedata
from collections import Counter
from dataclasses import dataclass, field, replace

from kinoray.annotations.directory_index import DirectoryEntry, DirectoryIndex
from kinoray.annotations.gaze import FixationTable, GazeAnnotation
from kinoray.annotations.label_file import AnnotationRow, Annotations, LabelFile, read_class_names
from kinoray.annotations.layouts import LAYOUTS, Layout, LayoutName, detect_layout
from kinoray.data.schema import HELD_OUT_SPLITS
from kinoray.errors import UserError, format_truncated_list, pluralize, require
from kinoray.storage import StoragePath
from kinoray.video.files import TimeSpan, VideoSource, sort_naturally

MIN_GAZE_SIGMA = 0.1
MAX_GAZE_SIGMA = 10_000


@dataclass(frozen=True)
class VideoRecord:
    """One video to store, or one time span of it.

    Attributes:
        id: The path relative to the source directory, followed by `#t=start,end` for a time span.
        entry: The file or image sequence.
        source: What to decode.
        labels: The class names, without duplicates.
        splits: One split per fold. It is empty if kinoray chooses the split.
        group_values: The `group` cells of its rows. An automatic split keeps videos with a common value together.
        gaze: The ground truth for saliency.
    """

    id: str
    entry: DirectoryEntry
    source: VideoSource
    labels: tuple[str, ...]
    splits: tuple[str, ...]
    group_values: tuple[str, ...]
    gaze: GazeAnnotation | None = None

    @property
    def is_unlabeled(self) -> bool:
        """Whether the video can be in no split. Benchmarks publish test videos without their labels."""
        return not (self.labels or self.gaze or self.splits == ("test",))


@dataclass(frozen=True)
class VideoListing:
    """The videos of a source directory.

    Attributes:
        source: The directory.
        layout: The format of the labels.
        description: The layout and label files, for messages.
        records: The videos that exist, in natural order of their ids.
        missing_ids: The videos that the labels list but that do not exist.
        classes: The class names, in order of their indices.
        notes: Informational messages for the user.
        warnings: Messages about probable errors in the labels.
    """

    source: StoragePath
    layout: LayoutName
    description: str
    records: list[VideoRecord]
    missing_ids: list[str]
    classes: list[str]
    notes: list[str]
    warnings: list[str]

    @property
    def fold_count(self) -> int:
        """The number of folds that the source defines."""
        return max(len(record.splits) for record in self.records) or 1

    @property
    def held_out_splits(self) -> set[str]:
        """Those of "val" and "test" that the source defines."""
        splits = {split for record in self.records if not record.is_unlabeled for split in record.splits}
        return splits.intersection(HELD_OUT_SPLITS)


@dataclass
class _ResolvedRows:
    """Annotation rows that were matched to files. All three collections are in the order of the rows."""

    records_by_id: dict[str, VideoRecord] = field(default_factory=dict)
    missing_names_by_id: dict[str, str] = field(default_factory=dict)
    conflicting_split_ids: list[str] = field(default_factory=list)


def list_videos(
    source: StoragePath,
    labels: str | None = None,
    layout: LayoutName | None = None,
    classes: str | None = None,
    gaze_sigma: float | None = None,
    exclude: StoragePath | None = None,
) -> VideoListing:
    """List the videos in a directory together with their annotations, without decoding them.

    Args:
        source: The directory of videos.
        labels: A label file or a directory of them. By default, label files in `source` or directory names are used.
        layout: The format of the labels. By default, it is detected.
        classes: A file that gives the order of the classes and the names of numeric labels.
        gaze_sigma: The standard deviation, in pixels, of the saliency maps that are rendered from a fixation table.
        exclude: A subdirectory of `source` to leave out, such as the output directory.

    Raises:
        UserError: If the labels are invalid or ambiguous, or if too few of the listed videos exist.
    """
    require(source.is_directory(), f"There is no directory {source}. SOURCE must be the directory of videos.")
    index = DirectoryIndex(source, exclude)
    layout_name, files = detect_layout(index, StoragePath.parse(labels) if labels else None, layout)
    detected_layout = LAYOUTS[layout_name]

    annotations = detected_layout.read(files, index)
    if classes:
        annotations = _apply_class_names(annotations, read_class_names(classes))
    if gaze_sigma is not None:
        annotations = _apply_gaze_sigma(annotations, gaze_sigma)
    require(annotations.rows, f"{files[0].path} lists no videos." if files else f"{source} contains no videos.")
    annotations = _unify_label_spellings(annotations)

    resolved = _resolve_rows(annotations.rows, index, ignore_extension=detected_layout.is_benchmark)
    missing_warnings = _check_missing_videos(resolved, source, detected_layout)
    used_labels = _collect_labels(annotations)
    _check_labels_are_classes(used_labels, annotations)

    records_by_id = resolved.records_by_id
    notes = list(annotations.notes)
    if multi_label_ids := [record.id for record in records_by_id.values() if len(record.labels) > 1]:
        notes.append(_format_video_list(multi_label_ids, "with several labels"))
    return VideoListing(
        source=source,
        layout=layout_name,
        description=_describe_labels(annotations, detected_layout, files),
        records=[records_by_id[video_id] for video_id in sort_naturally(records_by_id)],
        missing_ids=list(resolved.missing_names_by_id),
        classes=annotations.classes or sort_naturally(used_labels),
        notes=notes,
        warnings=annotations.warnings + missing_warnings + _find_inconsistencies(resolved, annotations, index),
    )


def _collect_labels(annotations: Annotations) -> set[str]:
    return {label for row in annotations.rows for label in row.labels}


def _rename_labels(rows: list[AnnotationRow], new_names: dict[str, str]) -> list[AnnotationRow]:
    return [replace(row, labels=tuple(new_names.get(label, label) for label in row.labels)) for row in rows]


def _apply_class_names(annotations: Annotations, names_by_number: dict[str, str]) -> Annotations:
    """Apply --classes, which gives the order of the classes and the names of numeric labels."""
    classes = list(names_by_number.values())
    class_set = set(classes)
    new_names = {number: name for number, name in names_by_number.items() if number not in class_set}
    used_labels = _collect_labels(annotations)
    warnings = list(annotations.warnings)
    if "0" in names_by_number and "0" not in used_labels and used_labels & new_names.keys():
        warnings.append(
            "--classes numbers the classes from 0, but no video has label 0. "
            "If the labels start at 1, write each line of that file as `1 name`."
        )
    return replace(annotations, rows=_rename_labels(annotations.rows, new_names), classes=classes, warnings=warnings)


def _apply_gaze_sigma(annotations: Annotations, sigma: float) -> Annotations:
    require(
        MIN_GAZE_SIGMA <= sigma <= MAX_GAZE_SIGMA,
        f"--gaze-sigma must be between {MIN_GAZE_SIGMA} and {MAX_GAZE_SIGMA} pixels, got {sigma}.",
    )
    require(
        any(isinstance(row.gaze, FixationTable) for row in annotations.rows),
        "--gaze-sigma applies only to an eye tracker's fixation table, and the source has none.",
    )
    rows = [
        replace(row, gaze=replace(row.gaze, sigma=sigma)) if isinstance(row.gaze, FixationTable) else row
        for row in annotations.rows
    ]
    return replace(annotations, rows=rows)


def _unify_label_spellings(annotations: Annotations) -> Annotations:
    """Merge labels such as `jump` and `Jump`, using the class list's spelling or else the most frequent one."""

    def normalize_label(label: str) -> str:
        return unicodedata.normalize("NFC", " ".join(label.split())).casefold()

    label_counts = Counter(label for row in annotations.rows for label in row.labels)
    labels_by_frequency = sorted(label_counts, key=lambda label: (label_counts[label], label))
    # A later spelling overwrites an earlier one.
    preferred_spellings = {normalize_label(label): label for label in [*labels_by_frequency, *annotations.classes]}
    new_names = {}
    for label in label_counts:
        preferred_spelling = preferred_spellings[normalize_label(label)]
        if label != preferred_spelling and label not in annotations.classes:
            new_names[label] = preferred_spelling
    if not new_names:
        return annotations
    changes = [f"“{old_name}” as “{new_name}”" for old_name, new_name in new_names.items()]
    notes = [*annotations.notes, f"Read the label {format_truncated_list(changes)}."]
    return replace(annotations, rows=_rename_labels(annotations.rows, new_names), notes=notes)


def _resolve_rows(rows: list[AnnotationRow], index: DirectoryIndex, *, ignore_extension: bool) -> _ResolvedRows:
    """Match each row to a file. Several rows for one video are merged, which gives the video several labels."""
    resolved = _ResolvedRows()
    for row in rows:
        entry = index.find_entry(row.name, ignore_extension)
        if entry is None:
            resolved.missing_names_by_id[_format_video_id(row.name, row.span)] = row.name
            continue
        video_id = _format_video_id(entry.path, row.span)
        record = resolved.records_by_id.get(video_id)
        if record is None:
            source = VideoSource(index.root / entry.path, entry.is_image_sequence, row.span)
            record = VideoRecord(video_id, entry, source, (), row.splits, (), row.gaze)
        else:
            require(not row.gaze, f"There are two directories of gaze maps for {video_id}. Remove one of them.")
            if row.splits != record.splits:
                resolved.conflicting_split_ids.append(video_id)
            if row.splits == ("train",):
                record = replace(record, splits=row.splits)
        unique_labels = tuple(dict.fromkeys(record.labels + row.labels))
        group_values = tuple(dict.fromkeys(filter(None, (*record.group_values, row.group))))
        resolved.records_by_id[video_id] = replace(record, labels=unique_labels, group_values=group_values)
    return resolved


def _format_video_id(path: str, span: TimeSpan | None) -> str:
    path = path.encode(errors="surrogateescape").decode(errors="backslashreplace")  # Arrow strings must be UTF-8
    if span is None or span.ignore_if_trimmed:
        return path
    return f"{path}#t={span.start_seconds:.10g},{span.end_seconds:.10g}".removesuffix(",inf")


def _check_missing_videos(resolved: _ResolvedRows, source: StoragePath, layout: Layout) -> list[str]:
    """Return a warning if videos are missing. Raise `UserError` if most are, or all in the case of a benchmark."""
    missing_names = resolved.missing_names_by_id.values()
    if not missing_names:
        return []
    existing_count = len(resolved.records_by_id)
    message = (
        f"{len(missing_names):,} of {len(missing_names) + existing_count:,} listed videos were not found under "
        f"{source}: {format_truncated_list(missing_names)}."
    )
    min_existing_count = 1 if layout.is_benchmark else len(missing_names)
    require(existing_count >= min_existing_count, f"{message} Paths in a label file are relative to SOURCE.")
    return [message]


def _check_labels_are_classes(used_labels: set[str], annotations: Annotations) -> None:
    unknown_labels = sorted(used_labels - set(annotations.classes))
    if annotations.classes and unknown_labels:
        message = f"These labels are not in the class list: {format_truncated_list(unknown_labels)}."
        raise UserError(" ".join([message, *annotations.warnings]))  # a warning may explain the cause


def _find_inconsistencies(resolved: _ResolvedRows, annotations: Annotations, index: DirectoryIndex) -> list[str]:
    """Return warnings about videos that will not be used as the user may expect."""
    records = resolved.records_by_id.values()
    listed_paths = {record.entry.path for record in records}
    ids_by_problem = {
        "listed in two splits and kept in one, preferring train": list(dict.fromkeys(resolved.conflicting_split_ids)),
        "not in the label file, and skipped": [entry.path for entry in index.videos if entry.path not in listed_paths],
    }
    if any(row.labels for row in annotations.rows):
        unlabeled_ids = [record.id for record in records if not record.labels]
        ids_by_problem["without a label, and not used for training"] = unlabeled_ids
    if any(row.gaze for row in annotations.rows):
        ids_without_gaze = [record.id for record in records if not record.gaze]
        ids_by_problem["without gaze, and not used for training"] = ids_without_gaze
    return [_format_video_list(video_ids, problem) for problem, video_ids in ids_by_problem.items() if video_ids]


def _format_video_list(video_ids: list[str], description: str) -> str:
    return f"Found {pluralize(len(video_ids), 'video')} {description}: {format_truncated_list(video_ids)}."


def _describe_labels(annotations: Annotations, layout: Layout, files: list[LabelFile]) -> str:
    is_annotated = any(row.labels or row.gaze for row in annotations.rows)
    description = layout.description if is_annotated else "no labels"
    if files:
        description += f" ({format_truncated_list([file.path for file in files], 2)})"
    return description
