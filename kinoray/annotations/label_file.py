"""What the readers of all label formats share: the label file that they take and the records that they return."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from kinoray.annotations.gaze import GazeAnnotation
from kinoray.errors import UserError, format_truncated_list, require
from kinoray.storage import StoragePath
from kinoray.video.files import TimeSpan

_SPLITS_BY_ALIAS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validate": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
}

MAX_LABEL_FILE_BYTES = 10**9
_PREVIEW_BYTES = 2**14


@dataclass(frozen=True)
class AnnotationRow:
    """The annotation of one video, or of a time span in it.

    Attributes:
        name: The video as the label file spells it. `DirectoryIndex.find_entry` resolves it.
        labels: The class names.
        splits: One split per fold. It is empty if kinoray chooses the split.
        span: The annotated part of the video, or None for all of it.
        group: An automatic split keeps the videos of one group together.
        gaze: The ground truth for saliency.
    """

    name: str
    labels: tuple[str, ...] = ()
    splits: tuple[str, ...] = ()
    span: TimeSpan | None = None
    group: str | None = None
    gaze: GazeAnnotation | None = None


@dataclass(frozen=True)
class Annotations:
    """Everything that was read from a source's labels.

    Attributes:
        rows: The annotations, in the order in which they were read.
        classes: The class names in their official order. It is empty if the format defines none.
        notes: Informational messages for the user.
        warnings: Messages about probable errors in the labels.
    """

    rows: list[AnnotationRow]
    classes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def parse_split_name(word: str) -> str | None:
    """Return "train", "val" or "test" for a `word` such as "Training" or "val_set", or None for any other word."""
    alias = re.sub(r"[ _-]?(set|data|videos|clips|split)$", "", word.strip().lower())
    return _SPLITS_BY_ALIAS.get(alias)


def parse_directory_splits(path: str) -> list[str]:
    """Return the splits that the parent directories in `path` are named after, outermost first."""
    splits = (parse_split_name(directory) for directory in path.split("/")[:-1])
    return [split for split in splits if split]


@dataclass(frozen=True)
class LabelFile:
    """A UTF-8 text file at `path`, which is read on first use. For a gaze layout, `path` is a directory."""

    path: StoragePath

    @property
    def lowercase_name(self) -> str:
        """The file name in lowercase."""
        return self.path.name.lower()

    @property
    def splits(self) -> tuple[str, ...]:
        """The one split in the file's name, as in `train.csv` or `vallist.txt`. Empty if it has none or several."""
        words = re.findall(r"[a-z]+", self.lowercase_name.replace("list", " "))
        splits = {split for word in words if (split := parse_split_name(word))}
        return tuple(splits) if len(splits) == 1 else ()

    @functools.cached_property
    def preview(self) -> str:
        """The start of the file, which is enough to detect its format. It is readable even if the file is binary."""
        with self.path.open_random_access() as file:
            return file.read(_PREVIEW_BYTES).decode("utf-8-sig", errors="replace")

    @property
    def first_line(self) -> str:
        """The first line that is not blank, or "" if there is none."""
        lines = self.preview.strip().splitlines()
        return lines[0] if lines else ""

    @functools.cached_property
    def text(self) -> str:
        """The whole file. Raises `UserError` if it is too large or is not UTF-8."""
        with self.path.open_random_access() as file:
            require(file.size() <= MAX_LABEL_FILE_BYTES, f"{self.path} exceeds the limit of 1 GB for a label file.")
        try:
            return self.path.read_bytes().decode("utf-8-sig")
        except UnicodeDecodeError as error:
            line_number = error.object.count(b"\n", 0, error.start) + 1
            raise self.create_error(line_number, "this is not UTF-8 text. Save the file as “CSV UTF-8”.") from None

    def iter_lines(self) -> Iterator[tuple[int, str]]:
        """Yield the line number, counted from 1, and the stripped text of every line that is not blank."""
        for line_number, line in enumerate(self.text.splitlines(), 1):
            if stripped_line := line.strip():
                yield line_number, stripped_line

    def create_error(self, line_number: int, message: str) -> UserError:
        """Return a `UserError` that prefixes `message` with this file's path and `line_number`."""
        return UserError(f"{self.path}, line {line_number}: {message}")

    def find_siblings(self, pattern: str) -> list[LabelFile]:
        """Return the files in this file's directory whose lowercase names match the regular expression `pattern`."""
        directory = self.path.parent
        return [LabelFile(directory / name) for name in directory.list_names() if re.fullmatch(pattern, name.lower())]


def read_class_list(file: LabelFile) -> list[str]:
    """Return the class names in `file`, which has one per line, starting with class 0."""
    names = [name for _, name in file.iter_lines()]
    duplicates = [name for name, count in Counter(names).items() if count > 1]
    require(not duplicates, f"{file.path} lists a class twice: {format_truncated_list(duplicates)}.")
    return names


def read_class_names(path: str) -> dict[str, str]:
    """Read the file at `path`, which the user gave as --classes.

    Returns:
        The class names in order, keyed by their numeric labels. These start at 0, unless the lines are numbered
        consecutively from 1, as in `1 name`.
    """
    file_path = StoragePath.parse(path)
    require(file_path.is_file(), f"--classes {path}: there is no such file.")
    lines = read_class_list(LabelFile(file_path))
    matches = (re.fullmatch(r"(\d+)[\s,;:]+(.+)", line) for line in lines)
    numbered_names = {match[1]: match[2] for match in matches if match}
    for first_label in (0, 1):
        if list(numbered_names) == [str(first_label + index) for index in range(len(lines))]:
            return numbered_names
    return {str(index): name for index, name in enumerate(lines)}
