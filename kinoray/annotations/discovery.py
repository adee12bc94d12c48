"""Finds the videos under a path when no label file lists them.

Labels then come from directory names: `<class>/video`, `<split>/<class>/video` or `<class>/<split>/video`.
"""

from dataclasses import dataclass, field

from kinoray.annotations.directory_index import DirectoryEntry, DirectoryIndex
from kinoray.annotations.gaze_directories import list_non_gaze_sequences
from kinoray.annotations.label_file import AnnotationRow, Annotations, parse_split_name
from kinoray.annotations.split_directories import exclude_stray_videos, find_split_depths
from kinoray.errors import format_truncated_list, pluralize, require
from kinoray.storage import StoragePath
from kinoray.video.files import VideoSource, get_extension, list_images

WORKBOOK_EXTENSIONS = ("xls", "xlsx", "ods", "numbers")
_TABLE_EXTENSIONS = ("csv", "tsv", *WORKBOOK_EXTENSIONS)


@dataclass(frozen=True)
class DiscoveredVideos:
    """The videos under a path.

    Attributes:
        sources: The videos by relative path. The key is "" if the path itself is the video.
        notes: Messages for the user about what was skipped.
    """

    sources: dict[str, VideoSource]
    notes: list[str] = field(default_factory=list)


def _select_video_entries(
    video_files: list[DirectoryEntry], image_sequences: list[DirectoryEntry]
) -> tuple[list[DirectoryEntry], list[str]]:
    """Choose the entries to treat as videos: `video_files` or, only if there are none, `image_sequences`.

    Returns:
        The chosen entries, and a list with a note for the user if image sequences were skipped.
    """
    if not video_files:
        return image_sequences, []
    notes = []
    if image_sequences:
        paths = [entry.path for entry in image_sequences]
        notes.append(
            f"Skipped {pluralize(len(paths), 'image sequence')} because there are also video files: "
            f"{format_truncated_list(paths)}."
        )
    return video_files, notes


def discover_videos(path: StoragePath, exclude: StoragePath | None = None) -> DiscoveredVideos:
    """Find the videos to predict on. Directories of ground-truth saliency maps are not videos.

    Args:
        path: A video file, an image sequence, or a directory that contains either at any depth.
        exclude: A subdirectory to leave out, such as the output directory.

    Raises:
        UserError: If `path` does not exist or contains no videos.
    """
    if path.is_file():
        return DiscoveredVideos({"": VideoSource(path)})
    require(path.is_directory(), f"There is no file or directory {path}.")

    index = DirectoryIndex(path, exclude)
    image_sequences = list_non_gaze_sequences(index)
    # A few images next to longer image sequences are not a video.
    min_image_count = max((entry.image_count for entry in image_sequences), default=1)
    if not index.videos and len(list_images(path)) >= min_image_count:
        return DiscoveredVideos({"": VideoSource(path, is_image_sequence=True)})

    require(index.videos or index.image_sequences, f"{path} contains no videos.")
    entries, notes = _select_video_entries(index.videos, image_sequences)
    sources = {entry.path: VideoSource(path / entry.path, entry.is_image_sequence) for entry in entries}
    return DiscoveredVideos(sources, notes)


def read_unlabeled_videos(index: DirectoryIndex) -> Annotations:
    """Return one row without labels for each video in `index`."""
    entries, notes = _select_video_entries(index.videos, index.image_sequences)
    if index.other_files:
        paths = [entry.path for entry in index.other_files]
        notes.append(
            f"Skipped {pluralize(len(paths), 'file')} without a video extension: {format_truncated_list(paths)}."
        )
    return Annotations([AnnotationRow(entry.path) for entry in entries], notes=notes)


def read_class_directories(index: DirectoryIndex) -> Annotations:
    """Return one row for each video in `index`, with the class and split that its directories are named after."""
    unlabeled = read_unlabeled_videos(index)
    parent_lists = _strip_wrapper_directories([row.name.split("/")[:-1] for row in unlabeled.rows])
    split_depths = _find_split_depths(parent_lists)

    rows = []
    nested_rows = []
    for unlabeled_row, parents, split_depth in zip(unlabeled.rows, parent_lists, split_depths, strict=True):
        split = None if split_depth is None else parse_split_name(parents.pop(split_depth))
        row = AnnotationRow(unlabeled_row.name, labels=tuple(parents[:1]), splits=(split,) if split else ())
        rows.append(row)
        if len(parents) > 1:
            nested_rows.append(row)

    warnings = []
    if nested_rows:
        warnings.append(
            f"Found {pluralize(len(nested_rows), 'video')} in subdirectories of the class directories. The outermost "
            f"directory is the class: {nested_rows[0].name} is “{nested_rows[0].labels[0]}”."
        )
    table_paths = [entry.path for entry in index.other_files if get_extension(entry.path) in _TABLE_EXTENSIONS]
    if table_paths:
        warnings.append(
            f"No labels were read from {format_truncated_list(table_paths)}. A label table is a UTF-8 CSV file with "
            "the columns `path` and `label`. Pass the file as --labels to see why it was not recognized."
        )
    stray_names = dict.fromkeys(row.name for row in nested_rows if not row.splits)
    return exclude_stray_videos(Annotations(rows, notes=unlabeled.notes, warnings=warnings), stray_names)


def _strip_wrapper_directories(parent_lists: list[list[str]]) -> list[list[str]]:
    """Remove leading directories, such as `videos/`, that contain everything else and so are not classes."""
    while len({tuple(parents[:1]) for parents in parent_lists}) == 1 and max(map(len, parent_lists)) > 1:
        child_splits = {parse_split_name(parents[1]) for parents in parent_lists if len(parents) > 1}
        contains_splits = len(child_splits - {None}) > 1  # as `training_data/` may
        if parse_split_name(parent_lists[0][0]) and not contains_splits:
            break
        parent_lists = [parents[1:] for parents in parent_lists]
    return parent_lists


def _find_split_depths(parent_lists: list[list[str]]) -> list[int | None]:
    """Return the depth of each video's split directory, if it has one. One class named `train` is not a split."""
    names = {parents[0] for parents in parent_lists if parents}
    non_split_names = sorted(name for name in names if not parse_split_name(name))
    if not non_split_names:
        return [0 if parents else None for parents in parent_lists]
    require(
        not any(parse_split_name(parents[0]) for parents in parent_lists if len(parents) > 1),
        "SOURCE contains split directories, but also directories that are not splits: "
        f"{format_truncated_list(non_split_names)}. Rename them to train, val or test, or move them elsewhere.",
    )
    depths_in_class = find_split_depths([parents[1:] for parents in parent_lists])
    return [None if depth is None else depth + 1 for depth in depths_in_class]
