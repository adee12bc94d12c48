"""kinoray turns a directory of videos into a trained, evaluated and exportable model.

The names in `__all__` are the Python API, which docs/python.md describes.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kinoray.inference.clip_dataset import ClipDataset
    from kinoray.inference.predictor import Predictor, load_model

__all__ = ["ClipDataset", "Predictor", "load_model"]

_API_MODULES = {
    "ClipDataset": "kinoray.inference.clip_dataset",
    "Predictor": "kinoray.inference.predictor",
    "load_model": "kinoray.inference.predictor",
}


def __getattr__(name: str) -> Any:
    """Import an API name on first use, so that `kinoray --help` does not import torch."""
    if name not in _API_MODULES:
        raise AttributeError(f"module 'kinoray' has no attribute {name!r}")
    return getattr(import_module(_API_MODULES[name]), name)
