"""The results of `kinoray predict`, and the CSV and Parquet tables that they are written to.

The keys in the `to_json` methods are the documented `--json` output.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kinoray.errors import require
from kinoray.storage import StoragePath
from kinoray.tables import has_header, is_csv, open_csv_writer, open_parquet_writer

type TableKind = Literal["scores", "timeline", "maps"]  # also the stem of the table's default file name
type ResultWriter = Callable[[VideoResult], None]

_COLUMN_TYPES: dict[TableKind, dict[str, pa.DataType]] = {
    "scores": {
        "video": pa.string(),
        "label": pa.string(),
        "score": pa.float64(),
        "error": pa.string(),
    },
    "timeline": {
        "video": pa.string(),
        "start_seconds": pa.float64(),
        "end_seconds": pa.float64(),
        "label": pa.string(),
        "score": pa.float64(),
        "error": pa.string(),
    },
    "maps": {
        "video": pa.string(),
        "frames": pa.int64(),
        "maps": pa.string(),
        "error": pa.string(),
    },
}
_EMBEDDINGS_SCHEMA = pa.schema(
    {
        "video": pa.string(),
        "clip": pa.int32(),
        "start_seconds": pa.float64(),
        "end_seconds": pa.float64(),
        "embedding": pa.list_(pa.float32()),
    }
)


@dataclass(frozen=True)
class TimelineSpan:
    """An interval of a video with one label. `score` is the label's mean probability over the interval."""

    start_seconds: float
    end_seconds: float
    label: str
    score: float


@dataclass(frozen=True)
class ClassificationOutput:
    """The most probable class of a whole video, the probability of every class, and any Grad-CAM image."""

    label: str
    scores: dict[str, float]
    explanation_path: StoragePath | None = None

    def to_json(self) -> dict[str, Any]:
        """Return this output's part of the video's JSON object."""
        values: dict[str, Any] = {"label": self.label, "scores": self.scores}
        if self.explanation_path:
            values["explanation"] = self.explanation_path.uri
        return values

    def to_table_rows(self) -> list[dict[str, Any]]:
        """Return one row, with cells by column name. The table adds a column for each class."""
        return [{"label": self.label, "score": max(self.scores.values())}]


@dataclass(frozen=True)
class TimelineOutput:
    """The labeled spans of a video, their plot, and any captioned copy of the video."""

    spans: list[TimelineSpan]
    plot_path: StoragePath
    captions_path: StoragePath | None = None

    def to_json(self) -> dict[str, Any]:
        """Return this output's part of the video's JSON object."""
        values = {"spans": self.to_table_rows(), "plot": self.plot_path.uri}
        if self.captions_path:
            values["captions"] = self.captions_path.uri
        return values

    def to_table_rows(self) -> list[dict[str, Any]]:
        """Return one row for each span, with cells by column name."""
        return [asdict(span) for span in self.spans]


@dataclass(frozen=True)
class SaliencyOutput:
    """The directory with one PNG map for each frame of a video, and any overlay video."""

    frame_count: int
    map_directory: StoragePath
    overlay_path: StoragePath | None = None

    def to_json(self) -> dict[str, Any]:
        """Return this output's part of the video's JSON object."""
        overlay_uri = self.overlay_path.uri if self.overlay_path else None
        return {"frames": self.frame_count, "maps": self.map_directory.uri, "overlay": overlay_uri}

    def to_table_rows(self) -> list[dict[str, Any]]:
        """Return one row, with cells by column name."""
        return [{"frames": self.frame_count, "maps": self.map_directory.uri}]


@dataclass(frozen=True)
class ClipEmbedding:
    """The embedding of a test clip, or of a timeline window. Only a window has a start and an end."""

    vector: NDArray[np.float32]
    start_seconds: float | None = None
    end_seconds: float | None = None


@dataclass(frozen=True)
class VideoResult:
    """The result for one input video, which has either an `output` or an `error`.

    Attributes:
        video: The name of the video.
        output: The prediction, and the paths of the files written for it.
        embeddings: Empty unless `--embeddings` was given.
        warning: A problem that did not prevent decoding, such as truncation.
        error: The reason why the video could not be decoded.
    """

    video: str
    output: ClassificationOutput | TimelineOutput | SaliencyOutput | None = None
    embeddings: Sequence[ClipEmbedding] = ()
    warning: str | None = None
    error: str | None = None

    def to_json(self) -> dict[str, Any]:
        """Return the video's object in the `--json` output."""
        output_values = self.output.to_json() if self.output else {}
        return {"video": self.video, **output_values}


@contextmanager
def open_results_table(path: StoragePath, kind: TableKind, classes: Sequence[str]) -> Iterator[ResultWriter]:
    """Yield a function that appends a video's rows to the table at `path`.

    Every video gets at least one row, even if it failed or has no spans. A table of the kind "scores" also has a
    probability column for each of `classes`.

    Raises:
        UserError: If `path` exists and is not a table of predictions.
    """
    _check_replaceable(path)
    column_types = _COLUMN_TYPES[kind]
    score_classes = classes if kind == "scores" else []
    class_columns = [f"{name} (class)" if name in column_types else name for name in score_classes]
    schema = pa.schema([*column_types.items(), *((name, pa.float64()) for name in class_columns)])
    writer = open_csv_writer(path, schema.names) if is_csv(path) else open_parquet_writer(path, schema)

    with writer as write_row:

        def write_result(result: VideoResult) -> None:
            rows = result.output.to_table_rows() if result.output else []
            scores = result.output.scores if isinstance(result.output, ClassificationOutput) else {}
            for row in rows or [{}]:
                cells = {"video": result.video, **row, "error": result.error}
                write_row([*map(cells.get, column_types), *map(scores.get, score_classes)])

        yield write_result


@contextmanager
def open_embeddings_table(path: StoragePath) -> Iterator[ResultWriter]:
    """Yield a function that appends a video's embeddings to the Parquet file at `path`, one row for each clip."""
    with open_parquet_writer(path, _EMBEDDINGS_SCHEMA) as write_row:

        def write_result(result: VideoResult) -> None:
            for clip_index, embedding in enumerate(result.embeddings):
                write_row([result.video, clip_index, embedding.start_seconds, embedding.end_seconds, embedding.vector])

        yield write_result


def _check_replaceable(path: StoragePath) -> None:
    """Prevent a mistyped --out from overwriting an unrelated file, such as the user's table of labels."""
    require(not path.is_directory(), f"--out {path} is a directory. Set --out to a different path.")
    known_headers = [",".join(columns) for columns in _COLUMN_TYPES.values()]
    require(
        not path.is_file() or has_header(path, *known_headers),
        f"{path} already exists and is not a table of predictions. Set --out to a different path.",
    )
