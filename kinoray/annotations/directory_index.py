"""The files under a source directory, and matching the paths in annotations to them by suffix."""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby

from kinoray.annotations.label_file import parse_directory_splits
from kinoray.errors import UserError, format_truncated_list
from kinoray.hashing import compute_digest
from kinoray.storage import FileInfo, StoragePath
from kinoray.video.files import VIDEO_EXTENSIONS, get_extension, get_image_kind, is_system_file, strip_video_extension


def split_path(path: str) -> list[str]:
    """Return the components of `path`, normalized so that case, Unicode form and the type of slash do not matter."""
    normalized = unicodedata.normalize("NFC", path).casefold().replace("\\", "/")
    return [component for component in normalized.split("/") if component not in ("", ".")]


def _get_video_keys(path: str) -> set[str]:
    key = "/".join(split_path(path))
    return {key, strip_video_extension(key)}


class PathSuffixIndex:
    """Finds paths by a suffix of whole components: `b/c.mp4` is a suffix of `a/b/c.mp4`, but not of `ab/c.mp4`.

    Args:
        paths: The paths to search.
        get_keys: Returns the normalized spellings of a path. The default applies `split_path`, and makes a video
            extension optional.
    """

    def __init__(self, paths: Iterable[str], get_keys: Callable[[str], Iterable[str]] = _get_video_keys) -> None:
        self._paths_by_key: dict[str, list[str]] = defaultdict(list)
        self._paths_by_proper_suffix: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            for key in get_keys(path):
                self._paths_by_key[key].append(path)
                for suffix in _list_suffixes(key)[1:]:
                    self._paths_by_proper_suffix[suffix].append(path)

    def find(self, name: str) -> list[str]:
        """Return the paths that equal `name` after `split_path` or, if there are none, the paths that end with it."""
        return self.find_key("/".join(split_path(name)))

    def find_key(self, key: str) -> list[str]:
        """Return the same as `find`, for a `key` that is already normalized."""
        return self._paths_by_key.get(key) or self.find_proper_suffix(key)

    def find_proper_suffix(self, key: str) -> list[str]:
        """Return the paths that end with the normalized `key` and have more components than it."""
        return self._paths_by_proper_suffix.get(key, [])

    def find_suffix(self, key: str) -> list[str]:
        """Return all paths that equal or end with the normalized `key`."""
        return self._paths_by_key.get(key, []) + self.find_proper_suffix(key)


def match_map_directories(predicted: Iterable[str], ground_truth: Iterable[str]) -> dict[str, list[str]]:
    """Match directories of predicted saliency maps to the ground truth that shares their longest path suffix.

    `001.AVI` matches `0001`, and `clip/images` matches `clip`. Paths under different split directories never match.

    Args:
        predicted: The relative paths of the directories of predictions.
        ground_truth: The relative paths or video ids of the ground truth.

    Returns:
        The best matches of each predicted path that has any. More than one match means that the path is ambiguous.
    """
    index = PathSuffixIndex(ground_truth, lambda path: [_get_clip_key(path)])
    matches = {}
    for path in predicted:
        for suffix in _list_suffixes(_get_clip_key(path)):
            candidates = [candidate for candidate in index.find_suffix(suffix) if _is_same_split(path, candidate)]
            if suffix and candidates:
                matches[path] = candidates
                break
    return matches


def _list_suffixes(key: str) -> list[str]:
    """Return `key` and each of its shorter suffixes, longest first."""
    components = key.split("/")
    return ["/".join(components[start:]) for start in range(len(components))]


def _get_clip_key(path: str) -> str:
    """Drop what differs between the spellings of a clip: extension, leading zeros, and `images` or `maps`."""
    components = strip_video_extension(path).casefold().split("/")
    return "/".join(re.sub(r"^0+(?=\d+$)", "", name) for name in components if name not in ("images", "maps"))


def _is_same_split(first_path: str, second_path: str) -> bool:
    return len({*parse_directory_splits(first_path), *parse_directory_splits(second_path)}) <= 1


@dataclass(frozen=True)
class DirectoryEntry:
    """A file, or a directory that is an image sequence.

    Attributes:
        path: The path relative to the indexed directory, with forward slashes.
        size_bytes: The size of the file, or of all the sequence's images.
        fingerprint: Changes when the content does. It is part of cache keys.
        image_count: The number of RGB frames in an image sequence, or 0 for a file.
        has_flow: Whether an image sequence contains precomputed flow images.
    """

    path: str
    size_bytes: int
    fingerprint: str
    image_count: int = 0
    has_flow: bool = False

    @property
    def is_image_sequence(self) -> bool:
        """Whether the entry is a directory of frames instead of a file."""
        return self.image_count > 0


class DirectoryIndex:
    """The contents of a directory tree, without hidden and system files.

    Args:
        root: The directory to list.
        exclude: A subdirectory to leave out, such as the output directory.

    Attributes:
        videos: The files with a video extension.
        image_sequences: The subdirectories that contain RGB images and no video file.
        other_files: The files that are neither videos nor images.
    """

    def __init__(self, root: StoragePath, exclude: StoragePath | None = None) -> None:
        self.root = root
        self.videos: list[DirectoryEntry] = []
        self.image_sequences: list[DirectoryEntry] = []
        self.other_files: list[DirectoryEntry] = []
        for directory, files in groupby(root.walk(), lambda file: file.path.rpartition("/")[0]):
            is_excluded = exclude is not None and exclude.contains((root / directory).uri)
            if not is_excluded and not any(map(is_system_file, directory.split("/"))):
                self._add_directory(directory, files)

    def find_entry(self, name: str, ignore_extension: bool = False) -> DirectoryEntry | None:
        """Find the entry whose path is `name` or, failing that, ends with `name`.

        Letter case, the type of slash and a missing video extension do not matter. `name` may also include the path
        that leads to `root`, even as it was on another computer.

        Args:
            name: A path from a label file.
            ignore_extension: Whether `name` also matches a video with a different extension, or an image sequence.

        Returns:
            The entry, or None if nothing matches.

        Raises:
            UserError: If several entries match equally well.
        """
        if name in self._entries_by_path:
            return self._entries_by_path[name]
        for key in self._list_search_keys(name, ignore_extension):
            paths = self._suffix_index.find_key(key)
            if len(paths) > 1:
                raise UserError(
                    f"{name} is ambiguous: it matches {format_truncated_list(paths)}. "
                    "Give its full path relative to SOURCE, or set SOURCE to one of those directories."
                )
            if paths:
                return self._entries_by_path[paths[0]]
        return None

    def _list_search_keys(self, name: str, ignore_extension: bool) -> list[str]:
        """Return `name` and whatever follows each occurrence of the root's name in it, normalized."""
        components = split_path(name)
        root_components = split_path(self.root.name)
        start_indices = [0]
        start_indices += [index + 1 for index, component in enumerate(components) if [component] == root_components]
        keys = []
        for start_index in start_indices:
            if key := "/".join(components[start_index:]):
                keys.append(key)
                if ignore_extension:
                    keys.append(strip_video_extension(key))
        return keys

    def _add_directory(self, directory: str, files: Iterable[FileInfo]) -> None:
        images = []
        image_kinds = []
        has_videos = False
        for file in files:
            name = file.path.rpartition("/")[2]
            if is_system_file(name):
                continue
            if image_kind := get_image_kind(name):
                images.append(file)
                image_kinds.append(image_kind)
                continue
            entry = DirectoryEntry(file.path, file.size_bytes, fingerprint=f"{file.size_bytes} {file.modified_ns}")
            if get_extension(name) in VIDEO_EXTENSIONS:
                self.videos.append(entry)
                has_videos = True
            else:
                self.other_files.append(entry)

        if directory and "rgb" in image_kinds and not has_videos:  # images next to videos are thumbnails
            sequence = DirectoryEntry(
                path=directory,
                size_bytes=sum(image.size_bytes for image in images),
                fingerprint=compute_digest([[image.path, image.size_bytes, image.modified_ns] for image in images]),
                image_count=image_kinds.count("rgb"),
                has_flow="flow_x" in image_kinds,
            )
            self.image_sequences.append(sequence)

    @functools.cached_property
    def _entries_by_path(self) -> dict[str, DirectoryEntry]:
        return {entry.path: entry for entry in (*self.other_files, *self.image_sequences, *self.videos)}

    @functools.cached_property
    def _suffix_index(self) -> PathSuffixIndex:
        return PathSuffixIndex(self._entries_by_path)
