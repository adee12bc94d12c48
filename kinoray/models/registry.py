"""Finding model families. Every subpackage of `kinoray.models` is one, so adding a family edits no other file."""

import pkgutil
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from kinoray.errors import require
from kinoray.models.family import ModelFamily

if TYPE_CHECKING:
    from kinoray.models.base import VideoModel


def list_families() -> dict[str, ModelFamily]:
    """Return all families by name, without importing torch."""
    families: dict[str, ModelFamily] = {}
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if module.ispkg:
            family = import_module(f"kinoray.models.{module.name}.config").FAMILY
            if family.name in families:
                raise ValueError(f"kinoray.models.{module.name} reuses the family name {family.name!r}")
            families[family.name] = family
    return families


def get_family(name: str) -> ModelFamily:
    """Return the family called `name`, or raise `UserError`."""
    families = list_families()
    require(name in families, f"There is no model family {name}. Choose one of: {', '.join(families)}.")
    return families[name]


def get_model_class(family: ModelFamily) -> "type[VideoModel]":
    """Import and return the model class of `family`."""
    return pkgutil.resolve_name(family.model_class)
