"""The split that each video had in earlier versions of a dataset, including the videos that were since removed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from kinoray.data.schema import HISTORY_DIRECTORY, HISTORY_SCHEMA, VERSIONS_DIRECTORY, Manifest, ShardLocation
from kinoray.storage import StoragePath

Splits = tuple[str, ...]  # one per fold


@dataclass(frozen=True, slots=True)
class HistoryEntry:
    """A video, as of the latest version that gave it a split.

    Attributes:
        id: Its id in that version.
        splits: Its splits, disregarding any conflict between the labels of its copies.
        rgb: Its frames. Their checksum still identifies the video after a rename.
        classes: Its class names, as in `SplitInfo.known_scene_classes`. Empty if they were not recorded.
        group_values: Its `group` cells, or None if they were not recorded.
        is_legacy: Whether its split dates from format version 1, which had no scenes and no label conflicts.
    """

    id: str
    splits: Splits
    rgb: ShardLocation
    classes: tuple[str, ...]
    group_values: tuple[str, ...] | None
    is_legacy: bool

    def to_json(self) -> dict[str, Any]:
        """Return the row of `HISTORY_SCHEMA`."""
        return {
            "id": self.id,
            "splits": self.splits,
            "rgb": self.rgb.to_json(),
            "classes": self.classes,
            "group_values": self.group_values,
            "is_legacy": self.is_legacy,
        }

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> Self:
        """Return the entry for a `row` of `HISTORY_SCHEMA`, or of an index."""
        group_values = row.get("group_values")
        return cls(
            id=row["id"],
            splits=tuple(row["splits"]),
            rgb=ShardLocation.from_json(row["rgb"]),
            classes=tuple(row.get("classes", ())),
            group_values=None if group_values is None else tuple(group_values),
            is_legacy=row.get("is_legacy", "group" not in row),
        )


def create_history_table(entries: Iterable[HistoryEntry]) -> pa.Table:
    """Return the stored form of `entries`."""
    return pa.Table.from_pylist([entry.to_json() for entry in entries], HISTORY_SCHEMA)


def read_history(directory: StoragePath, manifest: Manifest | None) -> list[HistoryEntry]:
    """Return the history of the dataset in `directory`, whose latest version, if any, is `manifest`.

    If none is stored, it is rebuilt from the indices of all versions. Their order is unknown, so a video that the
    latest version lacks counts as a training video if any version trained on it.
    """
    if manifest is None:
        return []
    latest_filename = f"{manifest.digest}.arrow"
    table = _read_table(directory / HISTORY_DIRECTORY / latest_filename)
    if table is not None:
        return [HistoryEntry.from_json(row) for row in _iterate_rows(table)]

    filenames = [name for name in (directory / VERSIONS_DIRECTORY).list_names() if name.endswith(".arrow")]
    entries: dict[tuple[str, str], HistoryEntry] = {}
    for filename in sorted(filenames, key=lambda name: name == latest_filename):
        index = _read_table(directory / VERSIONS_DIRECTORY / filename)
        for row in _iterate_rows(index) if index is not None else ():
            entry = HistoryEntry.from_json(row)
            key = (entry.id, entry.rgb.checksum)
            has_priority = filename == latest_filename or "train" in entry.splits or key not in entries
            if has_priority and has_usable_split(entry.splits):
                entries.pop(key, None)  # `match_history` prefers later entries.
                entries[key] = entry
    return list(entries.values())


def has_usable_split(splits: Splits) -> bool:
    """Return whether any fold of `splits` trains or scores on the video."""
    return not {"train", "val", "test"}.isdisjoint(splits)


def match_history(
    keys: Sequence[tuple[str, str] | None], history: Sequence[HistoryEntry]
) -> tuple[list[HistoryEntry | None], list[HistoryEntry]]:
    """Find the entries of videos whose frames are unchanged, even if they were renamed.

    Args:
        keys: The id and the checksum of each video, or None for a video that is not to be matched.
        history: The entries, each of which matches at most one video.

    Returns:
        The entry of each video, or None, and the entries that match no video.
    """
    unmatched = {(entry.id, entry.rgb.checksum): entry for entry in history}
    matches = [unmatched.pop(key, None) if key else None for key in keys]
    keys_by_checksum = defaultdict(list)
    for video_id, checksum in unmatched:
        keys_by_checksum[checksum].append((video_id, checksum))
    for index, key in enumerate(keys):
        if key and matches[index] is None and keys_by_checksum[key[1]]:
            matches[index] = unmatched.pop(keys_by_checksum[key[1]].pop())
    return matches, list(unmatched.values())


def _read_table(path: StoragePath) -> pa.Table | None:
    try:
        return pa.ipc.open_file(path.read_bytes()).read_all()
    except FileNotFoundError, pa.ArrowInvalid:
        return None


def _iterate_rows(table: pa.Table) -> Iterator[dict[str, Any]]:
    for batch in table.to_batches(max_chunksize=4096):
        yield from batch.to_pylist()
