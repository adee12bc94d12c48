"""Finds the groups of videos that must be on one side of a split: the connected components of their ties."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from kinoray.data.descriptors import VideoDescriptors
from kinoray.data.matching import find_components, find_duplicate_links, find_scene_links, get_scene_threshold
from kinoray.data.sampling import Indices
from kinoray.video.files import parse_video_id, strip_video_extension

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Mask = NDArray[np.bool_]
Links = NDArray[np.int64]  # pairs of video indices, of shape (links, 2)

_HMDB51_COMPOUND_CLASSES = (
    "brush_hair|climb_stairs|draw_sword|fall_floor|flic_flac|kick_ball|ride_bike|ride_horse|shake_hands|shoot_ball|"
    "shoot_bow|shoot_gun|swing_baseball|sword_exercise"
)
_UCF101_PATTERN = re.compile(r"(.+_g\d+)_c\d+", re.IGNORECASE)
_HMDB51_PATTERN = re.compile(rf"(.+?)_(?:{_HMDB51_COMPOUND_CLASSES}|[a-z]+)_[fhul]_[cn]m_np\d+_[a-z]+_[a-z]+_\d+")
_YOUTUBE_PATTERN = re.compile(r"(?:v_|Y)?([\w-]{11})((?:_\d+(?:\.\d+)?){1,2})", re.ASCII)
_KINETICS_TIMES_PATTERN = re.compile(r"_\d{6}_\d{6}")
_WORDS_PATTERN = re.compile(r"(?:[A-Z]?[a-z]{2,}|[A-Z]{3,}|\d|[_-])+")


def parse_recording_id(path: str) -> str | None:
    """Return the recording that the clip at `path` was cut from, if it is named as in a well-known dataset."""
    name = strip_video_extension(path.rpartition("/")[2])
    if match := _UCF101_PATTERN.fullmatch(name) or _HMDB51_PATTERN.fullmatch(name):
        return match[1].casefold()
    match = _YOUTUBE_PATTERN.fullmatch(name)
    # JumpingJack_1_2 also starts with 11 characters, but they read as words.
    if match and (_KINETICS_TIMES_PATTERN.fullmatch(match[2]) or not _WORDS_PATTERN.fullmatch(match[1])):
        return match[1]
    return None


def normalize_group_value(value: str) -> str:
    """Return the `group` cell `value` in a form that ignores letter case, spacing, and a final `.` or `.0`."""
    compact_value = re.sub(r"[\s\u200b\u2060\ufeff]", "", unicodedata.normalize("NFKC", value).casefold())
    return re.sub(r"^(\d+)\.0+$", r"\1", compact_value.rstrip("."))


class VideoGraph:
    """The ties between videos, for any subset of them.

    Videos are one *recording* if they share a `group` value, a source file or a recording id, or are copies of each
    other. They are one *group* if they are one recording or show one scene.

    Args:
        video_ids: The id of each video.
        group_values: The `group` cells of each video.
        checksums: The checksum of each video's frames.
        descriptors: The descriptors of the first videos. Any further videos have no scene and no fingerprint.

    Attributes:
        duplicate_ids: For each video, a number that only its copies share.
    """

    def __init__(
        self,
        video_ids: Sequence[str],
        group_values: Sequence[Collection[str]],
        checksums: Sequence[str],
        descriptors: VideoDescriptors,
    ) -> None:
        video_count = len(video_ids)
        self._descriptors = descriptors
        # A subset is matched with the same threshold, so that it has no ties that the whole set lacks.
        self._scene_threshold = get_scene_threshold(len(descriptors.scenes))
        self._scene_links = find_scene_links(descriptors, self._scene_threshold)
        self._scene_ids = find_components(video_count, self._scene_links)
        self._subset_scene_links: dict[bytes, Links] = {}

        exact_copy_links = _link_common_keys(_create_key_matrix([[checksum] for checksum in checksums]))
        self.duplicate_ids = find_components(video_count, exact_copy_links, find_duplicate_links(descriptors))
        videos = zip(video_ids, group_values, self.duplicate_ids.tolist(), strict=True)
        self._recording_keys = _create_key_matrix([_list_recording_keys(*video) for video in videos])

    def find_groups(self, is_member: Mask, ignores_scene: Mask | bool = False) -> Indices:
        """Return a number for each video's group within a subset. Each other video is a group of its own.

        Args:
            is_member: Whether each video is in the subset. No chain of ties passes through another video.
            ignores_scene: Whether to omit the scene ties of each video, or of all.
        """
        indices = np.flatnonzero(is_member)
        recording_links = indices[_link_common_keys(self._recording_keys[indices])]
        scene_links = self._get_scene_links(is_member & np.logical_not(ignores_scene))
        return find_components(len(is_member), recording_links, scene_links)

    def find_subset_groups(self, indices: Indices, ignores_scene: Mask) -> Indices:
        """Return what `find_groups` would for the videos at `indices`, in a time that depends only on their number."""
        positions = np.flatnonzero(~ignores_scene[indices] & (indices < len(self._descriptors.scenes)))
        scene_links = positions[self._match_scenes(indices[positions])]
        return find_components(len(indices), _link_common_keys(self._recording_keys[indices]), scene_links)

    def _get_scene_links(self, is_member: Mask) -> Links:
        """The stored links only span each scene, so a scene that loses a video has to be matched again."""
        cache_key = is_member.tobytes()
        if cache_key not in self._subset_scene_links:
            is_in_partial_scene = np.isin(self._scene_ids, self._scene_ids[~is_member])
            intact_links = self._scene_links[~is_in_partial_scene[self._scene_links[:, 0]]]
            indices = np.flatnonzero(is_member & is_in_partial_scene)
            self._subset_scene_links[cache_key] = np.concatenate([intact_links, indices[self._match_scenes(indices)]])
        return self._subset_scene_links[cache_key]

    def _match_scenes(self, indices: Indices) -> Links:
        """Return the scene links among the videos at `indices`, as positions in `indices`."""
        if len(indices) < 2:
            return np.empty((0, 2), np.int64)
        subset = VideoDescriptors(self._descriptors.scenes[indices], self._descriptors.fingerprints[indices])
        return find_scene_links(subset, self._scene_threshold)


def _list_recording_keys(video_id: str, group_values: Collection[str], duplicate_id: int) -> list[Hashable]:
    path, _ = parse_video_id(video_id)
    keys: list[Hashable] = [duplicate_id, path, *(("group", normalize_group_value(value)) for value in group_values)]
    if recording_id := parse_recording_id(path):
        keys.append(("recording", recording_id))
    return keys


def _create_key_matrix(keys_by_video: Sequence[Collection[Hashable]]) -> csr_array:
    """Return a sparse matrix with a row for each video and a column for each distinct key."""
    from scipy.sparse import csr_array  # SciPy is slow to import.

    columns_by_key: dict[Hashable, int] = {}
    columns = [columns_by_key.setdefault(key, len(columns_by_key)) for keys in keys_by_video for key in keys]
    row_starts = np.cumsum([0, *map(len, keys_by_video)])
    return csr_array(
        (np.ones(len(columns), bool), columns, row_starts), shape=(len(keys_by_video), len(columns_by_key))
    )


def _link_common_keys(key_matrix: csr_array) -> Links:
    """Link each row of `key_matrix` to the first row that has each of its keys."""
    rows, columns = key_matrix.nonzero()
    _, first_positions, inverse = np.unique(columns, return_index=True, return_inverse=True)
    return np.column_stack([rows[first_positions[inverse]], rows]).astype(np.int64)
