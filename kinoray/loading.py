"""Opening the MODEL argument of a command: a model directory, a run directory or an MLflow URI."""

import tempfile
from contextlib import ExitStack
from typing import TYPE_CHECKING

from kinoray.models.location import is_mlflow_uri, resolve_model_directory
from kinoray.tracking.store import download_model

if TYPE_CHECKING:
    from kinoray.models.base import VideoModel


def open_model(location: str) -> VideoModel:
    """Return the model at `location`, on the CPU and in eval mode.

    Args:
        location: A model directory, a run directory (which stands for its best model), or an MLflow `runs:/` or
            `models:/` URI.

    Raises:
        UserError: If there is no readable model there.
    """
    with ExitStack() as stack:
        if is_mlflow_uri(location):
            location = download_model(location, stack.enter_context(tempfile.TemporaryDirectory()))
        directory = resolve_model_directory(location)

        from kinoray.models.serialization import read_model  # imports torch, which a wrong path should not wait for

        return read_model(directory)
