"""Where a model is stored. This module does not import torch, so a mistyped path is reported at once."""

from kinoray.errors import require
from kinoray.locking import OutputKind, is_output_directory
from kinoray.storage import StoragePath

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
TRAINING_VIDEOS_FILE = "training_videos.arrow"  # absent from an imported model, and from one of kinoray 0.2.0


def is_mlflow_uri(location: str) -> bool:
    """Return whether `location` names a model in MLflow instead of a directory."""
    return location.startswith(("runs:/", "models:/"))


def resolve_model_directory(location: str) -> StoragePath:
    """Return the model directory `location`, or the best model of the run there. Raises `UserError` if it has none."""
    directory = StoragePath.parse(location)
    if is_output_directory(directory, OutputKind.RUN):
        require(
            (directory / "best" / CONFIG_FILE).is_file(),
            f"The run in {directory} has no model yet. Train it until its first validation.",
        )
        directory /= "best"
    require(
        (directory / CONFIG_FILE).is_file(),
        f"There is no model at {directory}. Give the --out directory of `kinoray train`, "
        f"or a directory that contains {CONFIG_FILE}.",
    )
    return directory
