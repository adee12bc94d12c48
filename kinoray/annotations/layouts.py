"""The supported ways to label a directory of videos, and the detection of which one a source uses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from kinoray.annotations import benchmarks, discovery, fixation_table, gaze_directories, label_table
from kinoray.annotations.directory_index import DirectoryIndex
from kinoray.annotations.label_file import Annotations, LabelFile
from kinoray.errors import UserError, format_truncated_list, require
from kinoray.storage import StoragePath
from kinoray.video.files import get_extension

# The values of --layout, which manifests also store.
LayoutName = Literal[
    "folders",
    "table",
    "ucf101",
    "hmdb51",
    "kinetics",
    "ssv2",
    "jester",
    "list",
    "unlabelled",
    "fixations",
    "dhf1k",
    "clips",
]

_LABEL_FILE_EXTENSIONS = ("csv", "tsv", "txt", "json", "list", "lst")
_MAX_LABEL_FILE_DEPTH = 2


@dataclass(frozen=True)
class Layout:
    """One way to label a directory of videos.

    Attributes:
        description: Names the layout in messages.
        read: Reads the annotations, given the label files and the index of the videos.
        matches_file: Tests whether a label file has this layout. It is None for a layout without label files.
        matches_directories: Tests whether directories of images have this layout, given the indices of the videos
            and of the labels.
        is_benchmark: Whether the labels list a whole benchmark. Users often have only some of its videos, or have
            them in another format.
        has_fold_files: Whether there are several label files per split, which `read` finds itself.
        requires_split_name: Whether a label file is only detected under SOURCE if it is named after a split. This
            is for formats that an unrelated file, such as a `notes.txt` that ends with a number, can resemble.
    """

    description: str
    read: Callable[[Sequence[LabelFile], DirectoryIndex], Annotations]
    matches_file: Callable[[LabelFile], bool] | None = None
    matches_directories: Callable[[DirectoryIndex, DirectoryIndex], bool] | None = None
    is_benchmark: bool = False
    has_fold_files: bool = False
    requires_split_name: bool = False

    @property
    def accepts_labels(self) -> bool:
        """Whether --labels applies to this layout."""
        return self.matches_file is not None or self.matches_directories is not None


# Detection tries the layouts in this order.
LAYOUTS: dict[LayoutName, Layout] = {
    "dhf1k": Layout(
        "gaze maps in the DHF1K layout",
        gaze_directories.read_dhf1k,
        matches_directories=gaze_directories.is_dhf1k_layout,
        is_benchmark=True,
    ),
    "clips": Layout(
        "gaze maps in one directory per clip",
        gaze_directories.read_clip_directories,
        matches_directories=gaze_directories.is_clip_layout,
        is_benchmark=True,
    ),
    "ucf101": Layout(
        "UCF101's official splits",
        benchmarks.read_ucf101,
        matches_file=benchmarks.is_ucf101_list,
        is_benchmark=True,
        has_fold_files=True,
    ),
    "hmdb51": Layout(
        "HMDB51's official splits",
        benchmarks.read_hmdb51,
        matches_file=benchmarks.is_hmdb51_list,
        is_benchmark=True,
        has_fold_files=True,
    ),
    "kinetics": Layout(
        "Kinetics tables",
        benchmarks.read_kinetics,
        matches_file=benchmarks.is_kinetics_table,
        is_benchmark=True,
    ),
    "ssv2": Layout(
        "Something-Something labels",
        benchmarks.read_something_something,
        matches_file=benchmarks.is_something_something_file,
        is_benchmark=True,
    ),
    "fixations": Layout(
        "a fixation table",
        fixation_table.read_fixation_tables,
        matches_file=fixation_table.is_fixation_table,
    ),
    "table": Layout(
        "a label table",
        label_table.read_label_tables,
        matches_file=label_table.is_label_table,
    ),
    "jester": Layout(
        "Jester tables",
        benchmarks.read_jester,
        matches_file=benchmarks.is_jester_table,
        is_benchmark=True,
        requires_split_name=True,
    ),
    "list": Layout(
        "TSM or MMAction2 lists",
        benchmarks.read_list_files,
        matches_file=benchmarks.is_list_file,
        is_benchmark=True,
        requires_split_name=True,
    ),
    "folders": Layout("class directories", lambda _, index: discovery.read_class_directories(index)),
    "unlabelled": Layout("no labels", lambda _, index: discovery.read_unlabeled_videos(index)),
}


def detect_layout(
    index: DirectoryIndex, labels: StoragePath | None, layout: LayoutName | None
) -> tuple[LayoutName, list[LabelFile]]:
    """Determine a source's layout and its label files.

    Args:
        index: The source directory.
        labels: The file or directory given as --labels. By default, the source is searched for label files.
        layout: The layout given as --layout. By default, it is detected.

    Returns:
        The layout's name and the files to pass to its `read`.

    Raises:
        UserError: If the options conflict, or if there are no or too many label files.
    """
    if layout and LAYOUTS[layout].matches_directories:
        require(
            labels is None or labels.is_directory(),
            f"With --layout {layout}, --labels must be the directory of gaze maps, but {labels} is not a directory.",
        )
        return layout, [LabelFile(labels)] if labels else []
    if layout and not LAYOUTS[layout].accepts_labels:
        require(labels is None, f"--layout {layout} does not use a label file. Remove --labels.")
        return layout, []
    if labels and labels.is_file():
        require(
            get_extension(labels.name) not in discovery.WORKBOOK_EXTENSIONS,
            f"{labels} is a spreadsheet workbook. Save it as “CSV UTF-8” and pass that file as --labels.",
        )
        file = LabelFile(labels)
        return layout or _detect_file_layout(file), [file]
    require(labels is None or labels.is_directory(), f"--labels {labels}: there is no such file or directory.")
    return _search_for_labels(index, labels, layout)


def _detect_file_layout(file: LabelFile) -> LayoutName:
    for name, layout in LAYOUTS.items():
        if layout.matches_file and layout.matches_file(file):
            return name
    return "table"  # its reader gives the most helpful error


def _search_for_labels(
    index: DirectoryIndex, label_directory: StoragePath | None, required_layout: LayoutName | None
) -> tuple[LayoutName, list[LabelFile]]:
    label_index = DirectoryIndex(label_directory) if label_directory else index
    candidates = [
        LabelFile(label_index.root / entry.path)
        for entry in label_index.other_files
        if entry.path.count("/") <= _MAX_LABEL_FILE_DEPTH and get_extension(entry.path) in _LABEL_FILE_EXTENSIONS
    ]
    is_explicit = label_directory is not None or required_layout is not None
    for name in [required_layout] if required_layout else LAYOUTS:
        layout = LAYOUTS[name]
        if layout.matches_directories and layout.matches_directories(index, label_index):
            return name, [LabelFile(label_directory)] if label_directory else []
        if layout.matches_file is None:
            continue
        files = [file for file in candidates if layout.matches_file(file)]
        if layout.requires_split_name and not is_explicit:
            files = [file for file in files if file.splits]
        if files:
            if not layout.has_fold_files:
                _check_one_file_per_split(files)
            return name, files
    if is_explicit:
        raise UserError(f"{label_index.root} contains no label file that kinoray can read. Pass the file as --labels.")
    return "folders", []


def _check_one_file_per_split(files: list[LabelFile]) -> None:
    split_count = len({file.splits for file in files if file.splits})
    require(
        len(files) in (1, split_count),
        f"Found several label files: {format_truncated_list([file.path for file in files], 6)}. "
        "Set --labels to one of them, or to a directory with one file per split (train, val, test).",
    )
