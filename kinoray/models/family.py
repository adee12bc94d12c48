"""The description of a model family. It does not import torch, so that `--help` can list every family quickly."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kinoray.config.train import TrainConfig


@dataclass(frozen=True, kw_only=True)
class ModelFamily:
    """A family's config.py assigns one of these to `FAMILY`, where the registry finds it.

    Attributes:
        name: The word after `kinoray train`. Models, runs and sweep files store it.
        summary: One line for `kinoray --help`.
        presets: The training configs by name. The first is the default.
        model_class: The dotted path of the family's `VideoModel` subclass, which is imported on first use.
        flag_aliases: Replacements for other programs' flags, such as {"--npb": "--batch-norm train"}. A key may
            include a value, as "--arch=mobilenetv2" does.
    """

    name: str
    summary: str
    presets: Mapping[str, TrainConfig]
    model_class: str
    flag_aliases: Mapping[str, str] = field(default_factory=dict)

    @property
    def default_config(self) -> TrainConfig:
        """The first preset."""
        return next(iter(self.presets.values()))
