"""The contents of a dataset's files, as described in docs/formats.md.

The keys in those files are part of the format. Each dataclass maps its fields to them in `to_json` and `from_json`.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

import pyarrow as pa

from kinoray.data.sampling import StoredSampling
from kinoray.video.frame_config import FrameConfig, VideoMetadata

FORMAT_VERSION = 2  # of the manifest and the index; version 2 adds groups and `Manifest.split`
SHARD_FORMAT_VERSION = 1
MANIFEST_FILENAME = "manifest.json"
VERSIONS_DIRECTORY = "versions"  # holds the manifest and index of every published version, named by digest
HISTORY_DIRECTORY = "history"  # holds the split history of every published version, named by digest
SHARDS_DIRECTORY = "shards"

IMAGES_PER_BATCH = 512
MAX_SEGMENTS = 1024

Stream = Literal["rgb", "flow", "gaze"]
STREAMS: tuple[Stream, ...] = ("rgb", "flow", "gaze")
SPLITS = ("train", "val", "test", "unused", "unlabelled")
HELD_OUT_SPLITS = ("val", "test")

SplitKind = Literal["automatic", "user", "official"]
OFFICIAL_LAYOUTS = ("ucf101", "hmdb51", "kinetics", "ssv2", "jester", "dhf1k", "clips")  # values of --layout
KNOWN_SCENES_NOTE = (
    "The score holds for known scenes only: at least one class has too few scenes to hold one out, so the same scenes "
    "are on both sides of the split."
)

# One row per image. A record batch holds up to `IMAGES_PER_BATCH` consecutive images of one video.
SHARD_SCHEMA = pa.schema(
    [("video", pa.string()), ("kind", pa.string()), ("frame", pa.int32()), ("data", pa.large_binary())],
    metadata={"format_version": str(SHARD_FORMAT_VERSION)},
)

_LOCATION_TYPE = pa.struct(
    [
        ("shard", pa.string()),
        ("first_batch", pa.int32()),
        ("images", pa.int32()),
        ("checksum", pa.string()),
        ("offsets_at", pa.list_(pa.int64())),
        ("data_at", pa.list_(pa.int64())),
    ]
)

# One row per video; see `IndexEntry`.
INDEX_SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("labels", pa.list_(pa.int32())),
        ("splits", pa.list_(pa.string())),
        ("frames", pa.int32()),
        ("width", pa.int32()),
        ("height", pa.int32()),
        ("fps", pa.float64()),
        ("warning", pa.string()),
        ("rgb", _LOCATION_TYPE),
        ("flow", _LOCATION_TYPE),
        ("gaze", _LOCATION_TYPE),
        ("gazed", pa.list_(pa.int32())),
        ("group", pa.int32()),
        ("split_group", pa.int32()),
        ("duplicate_set", pa.int32()),
    ],
    metadata={"format_version": str(FORMAT_VERSION)},
)

# One row per video that has had a split in any version since the last --resplit.
HISTORY_SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("splits", pa.list_(pa.string())),
        ("rgb", _LOCATION_TYPE),
        ("classes", pa.list_(pa.string())),
        ("group_values", pa.list_(pa.string())),
        ("is_legacy", pa.bool_()),
    ],
    metadata={"format_version": str(FORMAT_VERSION)},
)


@dataclass(frozen=True)
class ShardLocation:
    """Where the images of one stream of one video are stored.

    For each record batch, `offsets_positions` and `data_positions` hold the file positions of the two buffers of the
    `data` column, so that a single image can be read by byte range.
    """

    shard: str
    first_batch: int
    image_count: int
    checksum: str  # of the encoded images
    offsets_positions: list[int]
    data_positions: list[int]

    def to_json(self) -> dict[str, Any]:
        """Return the stored form, which the index and the shard metadata have in common."""
        return {
            "shard": self.shard,
            "first_batch": self.first_batch,
            "images": self.image_count,
            "checksum": self.checksum,
            "offsets_at": self.offsets_positions,
            "data_at": self.data_positions,
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Return the location whose stored form is `fields`."""
        return cls(
            shard=fields["shard"],
            first_batch=fields["first_batch"],
            image_count=fields["images"],
            checksum=fields["checksum"],
            offsets_positions=fields["offsets_at"],
            data_positions=fields["data_at"],
        )


@dataclass(frozen=True)
class IndexEntry:
    """One video: a row of the dataset index."""

    id: str
    labels: list[int]  # indices into `Manifest.classes`
    splits: list[str]  # one per fold
    frame_count: int
    width: int
    height: int
    fps: float | None
    warning: str | None
    rgb: ShardLocation
    flow: ShardLocation | None = None
    gaze: ShardLocation | None = None
    fixation_runs: list[int] | None = None  # see `GazeMetadata`
    group: int | None = None  # see `Dataset.get_group_ids`
    split_group: int | None = None  # see `Dataset.get_resampling_group_ids`
    duplicate_set: int | None = None  # equal for the copies of one video, and None for a video without a copy

    @property
    def locations(self) -> dict[Stream, ShardLocation]:
        """The location of each stream that the video has."""
        return {stream: location for stream in STREAMS if (location := getattr(self, stream))}

    @property
    def fixated_frame_count(self) -> int:
        """The number of frames that have fixations."""
        if not self.fixation_runs:
            return 0
        return sum(self.fixation_runs[1::2]) - sum(self.fixation_runs[::2])

    def to_json(self) -> dict[str, Any]:
        """Return the row of `INDEX_SCHEMA`."""
        return {
            "id": self.id,
            "labels": self.labels,
            "splits": self.splits,
            "frames": self.frame_count,
            "width": self.width,
            "height": self.height,
            "fps": self.fps,
            "warning": self.warning,
            "rgb": self.rgb.to_json(),
            "flow": self.flow.to_json() if self.flow else None,
            "gaze": self.gaze.to_json() if self.gaze else None,
            "gazed": self.fixation_runs,
            "group": self.group,
            "split_group": self.split_group,
            "duplicate_set": self.duplicate_set,
        }

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> Self:
        """Return the entry for a `row` of `INDEX_SCHEMA`."""
        return cls(
            id=row["id"],
            labels=row["labels"],
            splits=row["splits"],
            frame_count=row["frames"],
            width=row["width"],
            height=row["height"],
            fps=row["fps"],
            warning=row["warning"],
            rgb=ShardLocation.from_json(row["rgb"]),
            flow=ShardLocation.from_json(row["flow"]) if row["flow"] else None,
            gaze=ShardLocation.from_json(row["gaze"]) if row["gaze"] else None,
            fixation_runs=row.get("gazed"),
            group=row.get("group"),
            split_group=row.get("split_group"),
            duplicate_set=row.get("duplicate_set"),
        )


@dataclass(frozen=True)
class GazeMetadata:
    """What aligning the gaze annotations with a video's frames determined."""

    fixation_runs: list[int]  # start, stop, start, stop, ... of the runs of consecutive frames that have fixations
    warning: str | None


@dataclass(frozen=True)
class ShardEntry[Metadata]:
    """One video in a shard. `metadata` is `VideoMetadata` for RGB, `GazeMetadata` for gaze and None for flow."""

    location: ShardLocation
    size_bytes: int
    metadata: Metadata

    def to_json(self) -> dict[str, Any]:
        """Return the stored form, in which the keys of `metadata` are not nested."""
        fields: dict[str, Any] = {"place": self.location.to_json(), "size_bytes": self.size_bytes}
        match self.metadata:
            case VideoMetadata(frame_count, width, height, fps, warning):
                fields |= {"frames": frame_count, "width": width, "height": height, "fps": fps, "warning": warning}
            case GazeMetadata(fixation_runs, warning):
                fields |= {"gazed": fixation_runs, "warning": warning}
        return fields

    @staticmethod
    def from_json(fields: dict[str, Any]) -> ShardEntry[Any]:
        """Return the entry whose stored form is `fields`."""
        metadata: VideoMetadata | GazeMetadata | None = None
        if "frames" in fields:
            metadata = VideoMetadata(
                frame_count=fields["frames"],
                width=fields["width"],
                height=fields["height"],
                fps=fields["fps"],
                warning=fields["warning"],
            )
        elif "gazed" in fields:
            metadata = GazeMetadata(fixation_runs=fields["gazed"], warning=fields["warning"])
        return ShardEntry(ShardLocation.from_json(fields["place"]), fields["size_bytes"], metadata)


@dataclass(frozen=True)
class ShardMetadata:
    """The JSON file that is written beside a shard once it is complete. It lets a later job skip finished videos."""

    shard: str
    size_bytes: int
    sha256: str
    entries: dict[str, ShardEntry[Any]]  # by cache key
    format_version: int = SHARD_FORMAT_VERSION

    def to_json(self) -> dict[str, Any]:
        """Return the contents of the file."""
        return {
            "shard": self.shard,
            "size_bytes": self.size_bytes,
            "sha256": self.sha256,
            "videos": {key: entry.to_json() for key, entry in self.entries.items()},
            "format_version": self.format_version,
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Return the metadata for a file whose contents are `fields`."""
        return cls(
            shard=fields["shard"],
            size_bytes=fields["size_bytes"],
            sha256=fields["sha256"],
            entries={key: ShardEntry.from_json(entry) for key, entry in fields["videos"].items()},
            format_version=fields["format_version"],
        )


@dataclass(frozen=True)
class ShardInfo:
    """The size and checksum of a shard file, as listed in the manifest."""

    size_bytes: int
    sha256: str


@dataclass(frozen=True)
class VideoFailure:
    """A video that was listed in the source but could not be stored."""

    id: str
    reason: str


@dataclass(frozen=True)
class SplitOptions:
    """The options of `kinoray preprocess` that determine an automatic split."""

    val_fraction: float = 0.2
    test_fraction: float = 0.0
    split_seed: int = 0
    num_folds: int = 1


@dataclass(frozen=True)
class SplitInfo:
    """How a version's splits were determined.

    Attributes:
        kind: Who defined the held-out videos. It is "automatic" if the source defines neither val nor test.
        options: The options for the splits that the source does not define.
        inputs_digest: Covers everything that groups and splits are computed from, so that an update can reuse them.
        known_scene_classes: The classes whose scenes an automatic split ignores, because they have too few. The name
            "" stands for the videos without a class, such as those of a gaze dataset.
    """

    kind: SplitKind
    options: SplitOptions
    inputs_digest: str
    known_scene_classes: list[str] = field(default_factory=list)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Return the instance whose stored form is `fields`."""
        return cls(
            kind=fields["kind"],
            options=SplitOptions(**fields["options"]),
            inputs_digest=fields["inputs_digest"],
            known_scene_classes=fields["known_scene_classes"],
        )


@dataclass(frozen=True)
class Manifest:
    """The description of one version of a dataset."""

    digest: str  # covers options, classes, labels, splits and images, but not paths or shard boundaries
    source: str
    annotation_options: dict[str, Any]  # those of --labels, --classes, --layout and --gaze-sigma that were given
    frame_config: FrameConfig
    sampling: StoredSampling
    num_segments: int | None  # None if all frames are stored
    classes: list[str]
    fold_count: int
    shards: dict[str, ShardInfo]  # by file name
    failures: list[VideoFailure]
    split: SplitInfo | None = None  # None in format version 1
    format_version: int = FORMAT_VERSION

    @property
    def split_kind(self) -> SplitKind:
        """Who defined the splits. Format version 1 does not record it: "user" stands for any unofficial split."""
        if self.split:
            return self.split.kind
        return (
            "official" if self.fold_count > 1 or self.annotation_options.get("layout") in OFFICIAL_LAYOUTS else "user"
        )

    @property
    def split_options(self) -> SplitOptions:
        """The options for the splits that the source does not define."""
        return self.split.options if self.split else SplitOptions()

    @property
    def has_known_scenes_only(self) -> bool:
        """Whether the automatic split has scenes on both sides, because no split by scene exists."""
        return bool(self.split and self.split.known_scene_classes)

    @property
    def size_bytes(self) -> int:
        """The total size of the shards."""
        return sum(shard.size_bytes for shard in self.shards.values())

    @property
    def has_all_frames(self) -> bool:
        """Whether every frame is stored, and not only those of one sampling protocol."""
        return self.sampling == "all"

    def to_json(self) -> dict[str, Any]:
        """Return the contents of the manifest file."""
        return {
            "digest": self.digest,
            "source": self.source,
            "labelling": self.annotation_options,
            "pixels": asdict(self.frame_config),
            "sampling": self.sampling,
            "num_segments": self.num_segments,
            "classes": self.classes,
            "folds": self.fold_count,
            "shards": {name: asdict(shard) for name, shard in self.shards.items()},
            "failures": [asdict(failure) for failure in self.failures],
            **({"split": asdict(self.split)} if self.split else {}),
            "format_version": self.format_version,
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Return the manifest for a file whose contents are `fields`."""
        return cls(
            digest=fields["digest"],
            source=fields["source"],
            annotation_options=fields["labelling"],
            frame_config=FrameConfig(**fields["pixels"]),
            sampling=fields["sampling"],
            num_segments=fields["num_segments"],
            classes=fields["classes"],
            fold_count=fields["folds"],
            shards={name: ShardInfo(**shard) for name, shard in fields["shards"].items()},
            failures=[VideoFailure(**failure) for failure in fields["failures"]],
            split=SplitInfo.from_json(fields["split"]) if "split" in fields else None,
            format_version=fields["format_version"],
        )
