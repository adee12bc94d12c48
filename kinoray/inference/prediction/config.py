"""The options of `kinoray predict`."""

from dataclasses import dataclass

from kinoray.config.options import REQUIRED, CommandConfig, option
from kinoray.config.train import Precision
from kinoray.errors import require
from kinoray.storage import StoragePath

MIN_WINDOW_SECONDS = 0.01
MAX_WINDOW_SECONDS = 600  # the frames of one window are held in memory
MIN_VIDEOS_FOR_RAY = 32  # fewer videos finish locally before Ray has started
DEFAULT_OUTPUT_DIRECTORY = "predictions"
TABLE_EXTENSIONS = (".csv", ".parquet")

# The headings in --help.
OUTPUT = "Output"
CLASSIFIERS = "Classifiers"
SALIENCY_MODELS = "Saliency models"
RESOURCES = "Resources"


@dataclass(frozen=True, kw_only=True)
class PredictConfig(CommandConfig):
    """Predict the classes or the saliency maps of videos.

    Each video is resized and sampled in the same way as the model's training data.
    """

    model: str = option(
        REQUIRED,
        "A run directory (which selects its best model), a model directory such as RUN/last, or an MLflow URI.",
        positional=True,
    )
    inputs: tuple[str, ...] = option(
        REQUIRED,
        "Video files, directories of frames, directories that contain either, or datasets.",
        positional=True,
    )
    out: str | None = option(
        None,
        "The output directory, or a table NAME.csv or NAME.parquet. With a table, other files go into the directory "
        "NAME.",
        group=OUTPUT,
        metavar="PATH",
        default_hint=f"{DEFAULT_OUTPUT_DIRECTORY}, if there are files to write",
    )
    json: bool = option(False, "Print all class scores, timeline spans or map locations as JSON.", group=OUTPUT)
    window: float | None = option(
        None,
        "Predict a timeline by classifying consecutive windows of this duration. Use the typical duration of the "
        "training videos.",
        group=CLASSIFIERS,
        ge=MIN_WINDOW_SECONDS,
        le=MAX_WINDOW_SECONDS,
        metavar="SECONDS",
    )
    captions: bool = option(
        False, "With --window, also write a copy of each video with its labels as captions.", group=CLASSIFIERS
    )
    embeddings: bool = option(False, "Write the embedding of each clip to embeddings.parquet.", group=CLASSIFIERS)
    explain: bool = option(False, "Write a Grad-CAM image of the frames that the model classified.", group=CLASSIFIERS)
    stride: int = option(
        1, "Run the model on every Nth frame, and interpolate the maps in between.", group=SALIENCY_MODELS, ge=1
    )
    overlay: bool = option(True, "Also write a copy of each video with its maps overlaid.", group=SALIENCY_MODELS)
    precision: Precision = option(
        "auto", "The compute precision. auto selects the fastest that the hardware supports.", group=RESOURCES
    )
    num_workers: int | None = option(
        None,
        "Number of Ray workers. 0 predicts in this process, without Ray.",
        group=RESOURCES,
        ge=0,
        default_hint=f"0 for fewer than {MIN_VIDEOS_FOR_RAY} videos, otherwise the cluster's capacity",
    )

    def validate(self) -> None:
        super().validate()
        require(self.inputs, "No input was given. Usage: kinoray predict MODEL VIDEO.")
        require(self.window or not self.captions, "--captions requires --window SECONDS.")
        require(
            not (self.window and self.explain),
            "--explain applies only to whole videos. Remove either --explain or --window.",
        )

    def get_table_path(self) -> StoragePath | None:
        """Return the path of `out` if it names a table, or else None."""
        if not self.out:
            return None
        path = StoragePath.parse(self.out)
        return path if path.name.lower().endswith(TABLE_EXTENSIONS) else None

    def get_output_directory(self) -> StoragePath:
        """Return the directory for output files. If `out` names a table, this is its path without the extension."""
        table_path = self.get_table_path()
        if table_path:
            return StoragePath(table_path.uri.rpartition(".")[0])
        return StoragePath.parse(self.out or DEFAULT_OUTPUT_DIRECTORY)
