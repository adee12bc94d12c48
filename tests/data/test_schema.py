"""The dataclasses must read and write exactly the keys that existing datasets contain."""

import pytest

from kinoray.data.schema import INDEX_SCHEMA, GazeMetadata, IndexEntry, Manifest, ShardMetadata
from kinoray.video.frame_config import VideoMetadata

LOCATION = {"shard": "a.arrow", "first_batch": 1, "images": 12, "checksum": "c", "offsets_at": [8], "data_at": [64]}
FRAME_FIELDS = {"frames": 12, "width": 48, "height": 32, "fps": 25.0, "warning": None}


@pytest.mark.parametrize(
    ("entry_fields", "expected_metadata"),
    [
        (FRAME_FIELDS, VideoMetadata(frame_count=12, width=48, height=32, fps=25.0, warning=None)),
        ({"gazed": [0, 3], "warning": "late"}, GazeMetadata(fixation_runs=[0, 3], warning="late")),
        ({}, None),
    ],
    ids=["rgb", "gaze", "flow"],
)
def test_shard_metadata_round_trips(entry_fields, expected_metadata):
    entry = {"place": LOCATION, "size_bytes": 90} | entry_fields
    stored = {"shard": "a.arrow", "size_bytes": 100, "sha256": "s", "videos": {"key": entry}, "format_version": 1}
    metadata = ShardMetadata.from_json(stored)
    assert metadata.entries["key"].metadata == expected_metadata
    assert metadata.to_json() == stored


def test_index_entry_round_trips():
    row = {"id": "a.mp4", "labels": [2], "splits": ["val"], **FRAME_FIELDS}
    row |= {"rgb": LOCATION, "flow": None, "gaze": LOCATION, "gazed": [0, 3, 5, 6]}
    row |= {"group": 4, "split_group": 7, "duplicate_set": None}
    assert list(row) == INDEX_SCHEMA.names
    assert IndexEntry.from_json(row).to_json() == row


SPLIT_FIELDS = {
    "kind": "automatic",
    "options": {"val_fraction": 0.1, "test_fraction": 0.3, "split_seed": 5, "num_folds": 1},
    "inputs_digest": "i",
    "known_scene_classes": ["a"],
}


@pytest.mark.parametrize("version_fields", [{"format_version": 1}, {"format_version": 2, "split": SPLIT_FIELDS}])
def test_manifest_round_trips(version_fields):
    stored = {
        "digest": "d",
        "source": "/videos",
        "labelling": {"layout": "table"},
        "pixels": {"short_side": 128, "fps": 5.0, "jpeg_quality": 90, "flow": "none"},
        "sampling": "sparse",
        "num_segments": 4,
        "classes": ["a", "b"],
        "folds": 3,
        "shards": {"a.arrow": {"size_bytes": 100, "sha256": "s"}},
        "failures": [{"id": "b.mp4", "reason": "the file is empty"}],
        **version_fields,
    }
    assert Manifest.from_json(stored).to_json() == stored
