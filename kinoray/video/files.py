"""Identifies videos and frame images by file name, and describes where a video is."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from kinoray.storage import StoragePath

# fmt: off
VIDEO_EXTENSIONS = frozenset([
    "264", "265", "3g2", "3gp", "3gpp", "amv", "apng", "asf", "av1", "avi", "avs", "bik", "dav", "divx", "drc", "dv",
    "dvr-ms", "f4v", "flv", "gif", "gxf", "h261", "h263", "h264", "h265", "h266", "hevc", "ismv", "ivf", "lrv", "m1v",
    "m2p", "m2t", "m2ts", "m2v", "m4v", "mj2", "mjpeg", "mjpg", "mk3d", "mkv", "mod", "mov", "mp4", "mpe", "mpeg",
    "mpg", "mpv", "mts", "mxf", "nsv", "nut", "obu", "ogg", "ogm", "ogv", "qt", "rm", "rmvb", "roq", "swf", "tod",
    "ts", "vc1", "vob", "vro", "vvc", "webm", "wmv", "wtv", "xvid", "y4m",
])
# fmt: on
IMAGE_EXTENSIONS = frozenset(["bmp", "jpeg", "jpg", "png", "ppm", "tif", "tiff", "webp"])

_SYSTEM_FILE_PREFIXES = (".", "~$")
_SYSTEM_FILE_NAMES = ("thumbs.db", "desktop.ini", "__macosx", "@eadir")
_FLOW_IMAGE_PATTERN = re.compile(r"(?:flow_?)?([xy])_?\d+\.", re.IGNORECASE)

_SECONDS_PATTERN = r"\d+(?:\.\d+)?(?:e[+-]\d+)?"
_SPAN_ID_PATTERN = re.compile(rf"(.+)#t=({_SECONDS_PATTERN})(?:,({_SECONDS_PATTERN}))?", re.DOTALL)


class DecodeError(Exception):
    """One video cannot be decoded or stored.

    The message is a lowercase clause without a final period, because callers embed it in lists of failures.
    """


@dataclass(frozen=True)
class TimeSpan:
    """The part of a video to decode.

    Attributes:
        start_seconds: The inclusive start, measured from the start of the stream.
        end_seconds: The exclusive end.
        ignore_if_trimmed: Whether to decode the whole file if it is so short that it was already trimmed to this span.
    """

    start_seconds: float = 0.0
    end_seconds: float = math.inf
    ignore_if_trimmed: bool = False

    def to_json(self) -> dict[str, float | bool]:
        """Return the span as it appears in cache keys. Renaming a key here invalidates existing datasets."""
        return {
            "start_seconds": self.start_seconds,
            "end_seconds": self.end_seconds,
            "unless_cut": self.ignore_if_trimmed,
        }


def parse_video_id(video_id: str) -> tuple[str, TimeSpan]:
    """Return the path and the time span in `video_id`. The span of a whole file is unbounded."""
    match = _SPAN_ID_PATTERN.fullmatch(video_id)
    if match is None:
        return video_id, TimeSpan()
    return match[1], TimeSpan(float(match[2]), float(match[3] or math.inf))


@dataclass(frozen=True)
class VideoSource:
    """A video to decode.

    Attributes:
        path: The video file, or the directory of an image sequence.
        is_image_sequence: Whether `path` is a directory with one image per frame.
        span: The part to decode, or None for the whole video.
    """

    path: StoragePath
    is_image_sequence: bool = False
    span: TimeSpan | None = None


def get_extension(name: str) -> str:
    """Return the lowercase extension of `name` without the dot, or "" if there is none."""
    _, dot, extension = name.rpartition(".")
    return extension.lower() if dot else ""


def strip_video_extension(path: str) -> str:
    """Return `path` without its extension if that is a video extension, and unchanged otherwise."""
    return path.rpartition(".")[0] if get_extension(path) in VIDEO_EXTENSIONS else path


def is_system_file(name: str) -> bool:
    """Return whether `name` is hidden, or is metadata written by an operating system or an archiver."""
    return name.startswith(_SYSTEM_FILE_PREFIXES) or name.lower() in _SYSTEM_FILE_NAMES


def get_image_kind(name: str) -> str | None:
    """Return "rgb", "flow_x" or "flow_y" for the file name `name`, or None if it is not an image."""
    if get_extension(name) not in IMAGE_EXTENSIONS or is_system_file(name):
        return None
    if match := _FLOW_IMAGE_PATTERN.match(name):
        return f"flow_{match[1].lower()}"
    return "rgb"


def sort_naturally(names: Iterable[str]) -> list[str]:
    """Return `names` sorted case-insensitively, with digits compared as numbers so that 2 precedes 10."""

    def get_sort_key(name: str) -> tuple[list[str | int], str]:
        parts = re.split(r"([0-9]{1,100})", name.casefold())  # the odd indices are runs of digits
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], name

    return sorted(names, key=get_sort_key)


def list_images(directory: StoragePath, kind: str = "rgb") -> list[StoragePath]:
    """Return the images of one `kind` (see `get_image_kind`) in `directory`, in natural order."""
    names = (name for name in directory.list_names() if get_image_kind(name) == kind)
    return [directory / name for name in sort_naturally(names)]
