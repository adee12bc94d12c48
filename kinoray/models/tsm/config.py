"""The options, presets and architecture config of TSM, the Temporal Shift Module classifier."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Literal

from kinoray.config.options import option, validate_options
from kinoray.config.train import DATA, MODEL, OPTIMIZATION, ClassifierTrainConfig
from kinoray.errors import require
from kinoray.models.constants import IMAGENET_MEAN, IMAGENET_STD
from kinoray.models.family import ModelFamily


@dataclass(frozen=True, kw_only=True)
class TSMOptions:
    """The architecture options, which `TSMConfig` stores and `TSMTrainConfig` offers on the command line."""

    arch: str = option(
        "resnet50",
        "Backbone: a ResNet, ResNeXt or MobileNetV2 from timm, or any timm model with --no-shift.",
        group=MODEL,
        metavar="NAME",
    )
    modality: Literal["RGB", "Flow", "RGBDiff"] = option(
        "RGB", "Input of each segment: a frame, 5 optical flow fields, or 5 frame differences.", group=MODEL
    )
    num_segments: int = option(8, "Number of frames in a clip.", group=MODEL, ge=1)
    shift: bool = option(
        True, "Shift channels between frames. Without it the model is a TSN, which ignores frame order.", group=MODEL
    )
    shift_div: int = option(8, "Shift 1/N of the channels in each direction.", group=MODEL, ge=2)
    shift_place: Literal["blockres", "block"] = option(
        "blockres", "Position of the shift: inside the residual branch, or before the whole block.", group=MODEL
    )
    online: bool = option(False, "Shift from past frames only, so that the model can run frame by frame.", group=MODEL)
    non_local: bool = option(False, "Add non-local (space-time attention) blocks to stages 2 and 3.", group=MODEL)
    temporal_pool: bool = option(False, "Halve the number of frames by max pooling before stage 2.", group=MODEL)
    dropout: float = option(0.5, "Dropout probability before the classification head.", group=MODEL, ge=0, lt=1)


@dataclass(frozen=True, kw_only=True)
class TSMConfig(TSMOptions):
    """The architecture of a TSM model."""

    num_classes: int
    mean: Sequence[float] = IMAGENET_MEAN  # the RGB normalization that the backbone's weights expect
    std: Sequence[float] = IMAGENET_STD

    def __post_init__(self) -> None:
        validate_options(self)
        require(self.shift or not self.online, "--online needs the shift, but this model has none. Add --shift.")
        require(
            not (self.online and (self.non_local or self.temporal_pool)),
            "--non-local and --temporal-pool read later frames, so they cannot be combined with --online.",
        )


@dataclass(frozen=True, kw_only=True)
class TSMTrainConfig(TSMOptions, ClassifierTrainConfig):
    """Train a TSM video classifier: an image model that shifts channels between the frames of a clip.

    As in the published code, biases train at twice the learning rate.
    """

    weights: str = option(
        "imagenet",
        "Pretrained backbone weights: imagenet (downloaded once), none, or a file with timm's state-dict keys.",
        group=MODEL,
        metavar="SOURCE",
    )
    tune_from: str | None = option(
        None,
        "Fine-tune this model or published checkpoint, which also sets --arch. "
        "The head is reinitialized if the classes differ.",
        group=MODEL,
        metavar="MODEL",
    )
    sampling: Literal["sparse", "dense"] = option(
        "sparse", "Sample the frames of a clip across the whole video, or within 64 consecutive frames.", group=DATA
    )
    crop_size: int = option(224, "Height and width of the model's input, in pixels.", group=DATA, ge=16, le=4096)
    head_lr: float = option(5, "Learning-rate multiplier for a newly initialized head.", group=OPTIMIZATION, ge=0)
    batch_norm: Literal["train", "partial", "frozen"] = option(
        "train", "Which pretrained BatchNorm layers train: all, only the first, or none.", group=MODEL
    )
    frozen_stages: int | None = option(
        None,
        "Freeze the stem and the first N stages of a pretrained RGB ResNet, which skips their backward pass. "
        "BatchNorm statistics still update.",
        group=MODEL,
        ge=0,
        le=4,
    )

    def validate(self) -> None:
        super().validate()
        require(
            self.batch_norm == "train" or self.is_pretrained,
            f"--batch-norm {self.batch_norm} would freeze BatchNorm layers that are untrained. "
            "With --weights none, use --batch-norm train.",
        )

    def get_unused_options(self) -> dict[str, str]:
        unused = super().get_unused_options()
        if self.tune_from:
            unused["weights"] = "with --tune-from"
        if not self.shift:
            unused |= dict.fromkeys(["shift_div", "shift_place"], "without --shift")
        return unused

    @property
    def source_model(self) -> str | None:
        return self.tune_from

    @property
    def is_pretrained(self) -> bool:
        """Whether the backbone starts from trained weights."""
        return bool(self.tune_from) or self.weights != "none"

    def create_model_config(self, num_classes: int) -> TSMConfig:
        """Return the architecture that these options select, for `num_classes` classes."""
        options = {field.name: getattr(self, field.name) for field in fields(TSMOptions)}
        return TSMConfig(num_classes=num_classes, **options)


# Learns from a few hundred clips in minutes, on two CPU cores.
_SMALL = TSMTrainConfig(
    arch="resnet18",
    crop_size=112,
    epochs=12,
    eval_freq=3,
    frozen_stages=2,
    batch_size=8,
    lr=0.005,
    head_lr=1,  # with a multiplier of 5 the head oscillates, and its gradients degrade the backbone
    dropout=0.1,
    lr_type="cos",
    sync_bn=True,  # one worker's partition of such a small batch gives noisy statistics
    warmup_epochs=1,
    weight_decay=5e-4,
)

_KINETICS400 = TSMTrainConfig(lr=0.02, batch_size=128, weight_decay=1e-4, lr_steps=(20, 40), epochs=50, flip=True)

_SSV2 = TSMTrainConfig(lr=0.01, batch_size=64, weight_decay=5e-4, lr_steps=(20, 40), epochs=50)

# The published UCF101 and HMDB51 results fine-tune a Kinetics model, which is passed as --tune-from.
_UCF101 = TSMTrainConfig(
    lr=0.001,
    batch_size=64,
    weight_decay=5e-4,
    lr_steps=(10, 20),
    epochs=25,
    dropout=0.8,
    batch_norm="partial",
    flip=True,
)

# The defaults of the published training script, so that its command lines keep their meaning.
_PUBLISHED = TSMTrainConfig(
    lr=0.001,
    batch_size=128,
    weight_decay=5e-4,
    lr_steps=(50, 100),
    epochs=120,
    clip_gradient=None,
    num_segments=3,
    shift=False,
    batch_norm="partial",
    flip=True,
    eval_freq=5,
)

FAMILY = ModelFamily(
    name="tsm",
    summary="train a Temporal Shift Module classifier",
    model_class="kinoray.models.tsm.model.TSM",
    presets={
        "small": _SMALL,
        "kinetics400": _KINETICS400,
        "ssv2": _SSV2,
        "ucf101": _UCF101,
        "hmdb51": _UCF101,
        "published": _PUBLISHED,
    },
    # The flags of the published training script that differ from ours by more than hyphens.
    flag_aliases={
        "-b": "--batch-size",
        "-j=0": "--loader-threads 1",
        "--arch=mobilenetv2": "--arch mobilenetv2_100",
        "-p": "--log-every",
        "--resume": "--out",
        "--npb": "--batch-norm train",
        "--no-partialbn": "--batch-norm train",
        "--dense-sample": "--sampling dense",
        "--consensus-type=avg": "",  # the only consensus that the published script can train
    },
)
