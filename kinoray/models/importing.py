"""Converting a published checkpoint into a model directory. Each family recognizes and converts its checkpoints."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from kinoray.config.options import REQUIRED, CommandConfig, option
from kinoray.errors import UserError, require
from kinoray.models.registry import get_model_class, list_families
from kinoray.storage import StoragePath

if TYPE_CHECKING:
    from kinoray.models.base import ImportedModel

# The sources that `ImportedModel.inferred_options` reports.
FROM_WEIGHTS = "the weights"
FROM_FILE_NAME = "the file name"
FROM_FLAG = "a flag"
FROM_PAPER = "the paper"

_TRAINING_OPTIONS = "How the checkpoint was trained, if neither its weights nor its file name record it"


@dataclass(frozen=True, kw_only=True)
class ImportConfig(CommandConfig):
    """Convert a checkpoint of a method's published code into a model directory.

    The architecture is inferred from the weights. Other options come from the file name or from flags.
    """

    file: Path = option(
        REQUIRED,
        "A released checkpoint, or one that the published training code wrote, such as ckpt.best.pth.tar.",
        positional=True,
    )
    out: str = option(REQUIRED, "New or empty directory for the model.", metavar="DIRECTORY")
    classes: str | None = option(
        None, "Text file with one class name per line.", metavar="FILE", default_hint="the names 0, 1, 2 and so on"
    )
    num_segments: int | None = option(None, "Number of frames in a clip.", group=_TRAINING_OPTIONS)
    shift_div: int | None = option(None, "1/N of the channels are shifted in each direction.", group=_TRAINING_OPTIONS)
    sampling: Literal["sparse", "dense"] | None = option(None, "Frame sampling in training.", group=_TRAINING_OPTIONS)
    online: bool = option(
        False, "The model shifts from past frames only. Checkpoints never record this.", group=_TRAINING_OPTIONS
    )
    json: bool = option(False, "Print the inferred options as JSON.")


def import_checkpoint(config: ImportConfig, class_names: list[str] | None = None) -> ImportedModel:
    """Convert the checkpoint `config.file`, write the model to `config.out`, and return it with its inferred options.

    `class_names` are the lines of the file `config.classes`, if that is set.

    Raises:
        UserError: If the output directory is not empty, or if no model family can convert the checkpoint.
    """
    # Imported late, so that --help and usage errors do not wait for torch.
    from kinoray.models.serialization import write_model
    from kinoray.models.weights import read_state_dict

    output_directory = StoragePath.parse(config.out)
    require(
        not output_directory.is_file() and not output_directory.list_names(),
        f"--out {output_directory} is not empty. Choose a new directory.",
    )
    state_dict = read_state_dict(config.file)
    for family in list_families().values():
        imported = get_model_class(family).from_published_checkpoint(config.file, state_dict, config, class_names)
        if imported:
            write_model(output_directory, imported.model)
            return imported
    raise UserError(
        f"{config.file} is not a published checkpoint of any model family. "
        "If it contains only a backbone, pass it to `kinoray train` as --weights."
    )
