"""The options, presets and architecture config of TASED-Net, the saliency model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Literal

from kinoray.config.options import option
from kinoray.config.train import MODEL, OPTIMIZATION, SaliencyTrainConfig
from kinoray.errors import require
from kinoray.models.family import ModelFamily

Upsampling = Literal["unpool", "tri", "trp"]
DecoderVariant = Literal["released", "late", "early-two-step", "late-two-step"]

WINDOW_LENGTHS = (4, 8, 16, 24, 32, 40, 48)
SPATIAL_STRIDE = 32  # of the encoder
TEMPORAL_STRIDE = 8
MAX_INPUT_SIDE = 2048


@dataclass(frozen=True, kw_only=True)
class TASEDOptions:
    """The architecture options, which `TASEDConfig` stores and `TASEDTrainConfig` offers on the command line."""

    num_frames: int = option(32, "Number of frames in a window: 4, or a multiple of 8 up to 48.", group=MODEL)
    height: int = option(224, "Input height, a multiple of 32. Whole frames are resized to it.", group=MODEL)
    width: int = option(384, "Input width, a multiple of 32. Whole frames are resized to it.", group=MODEL)
    upsampling: Upsampling = option(
        "unpool",
        "Decoder upsampling: unpooling with the encoder's pooling indices, trilinear interpolation, "
        "or transposed convolution.",
        group=MODEL,
    )
    decoder: DecoderVariant = option(
        "released",
        "Decoder variant: that of the released model, or one of the paper's three temporal aggregation strategies.",
        group=MODEL,
    )

    @property
    def encoded_frame_count(self) -> int:
        """The number of time steps in the encoder's output."""
        return max(1, self.num_frames // TEMPORAL_STRIDE)


@dataclass(frozen=True, kw_only=True)
class TASEDConfig(TASEDOptions):
    """The architecture of a TASED-Net model. The defaults describe the released model."""

    mean: Sequence[float] = (0.5, 0.5, 0.5)  # the RGB normalization that the encoder's weights expect
    std: Sequence[float] = (0.5, 0.5, 0.5)

    def __post_init__(self) -> None:
        require(
            self.num_frames in WINDOW_LENGTHS,
            f"--num-frames must be one of {', '.join(map(str, WINDOW_LENGTHS))}, not {self.num_frames}.",
        )
        require(
            all(0 < side <= MAX_INPUT_SIDE and side % SPATIAL_STRIDE == 0 for side in (self.height, self.width)),
            f"--height and --width must be multiples of {SPATIAL_STRIDE} up to {MAX_INPUT_SIDE}, "
            f"not {self.height} and {self.width}. Frames of any size are resized to them.",
        )


@dataclass(frozen=True, kw_only=True)
class TASEDTrainConfig(TASEDOptions, SaliencyTrainConfig):
    """Train a TASED-Net saliency model, which predicts where people look in the last frame of a window."""

    weights: str = option(
        "kinetics",
        "Pretrained encoder weights: kinetics (torchvision's, downloaded once), none, or an S3D checkpoint file.",
        group=MODEL,
        metavar="SOURCE",
    )
    tune_from: str | None = option(
        None, "Fine-tune this saliency model or published TASED-Net checkpoint.", group=MODEL, metavar="MODEL"
    )
    encoder_lr: float | None = option(
        None,
        "Constant learning rate for the encoder. With None, the encoder follows --lr and its schedule.",
        group=OPTIMIZATION,
        ge=0,
    )

    def check_batch_size(self, worker_count: int) -> None:
        super().check_batch_size(worker_count)
        encoded_area = (self.height // SPATIAL_STRIDE) * (self.width // SPATIAL_STRIDE)
        require(
            self.encoded_frame_count * encoded_area != 1 or self.batch_size >= 2 * worker_count * self.accumulate,
            f"At --height {self.height} and --width {self.width}, a micro-batch of one clip gives BatchNorm a single "
            "value per channel. Raise --batch-size, --height or --width.",
        )

    def get_unused_options(self) -> dict[str, str]:
        unused = super().get_unused_options()
        if self.tune_from:
            unused["weights"] = "with --tune-from"
        return unused

    def create_model_config(self) -> TASEDConfig:
        """Return the architecture that these options select."""
        return TASEDConfig(**{field.name: getattr(self, field.name) for field in fields(TASEDOptions)})


# Learns from scratch on a few minutes of video, in minutes on two CPU cores.
_SMALL = TASEDTrainConfig(
    weights="none",
    num_frames=4,
    height=64,
    width=128,
    epochs=4,
    steps_per_epoch=100,
    batch_size=8,
    optimizer="adamw",
    lr=0.004,
    lr_type="cos",
    warmup_epochs=0.3,
    weight_decay=0.01,
    sync_bn=True,
    val_clips=150,
)

# The published code sums the losses of a step's five micro-batches, whereas kinoray averages them. The learning
# rates are therefore five times the published ones, and the weight decay is a fifth of the published 2e-7.
_DHF1K = TASEDTrainConfig(
    epochs=10,
    steps_per_epoch=100,
    batch_size=40,
    accumulate=5,
    lr=5 * 0.1,
    encoder_lr=5 * 0.001,
    weight_decay=4e-8,
    lr_steps=(750, 950),
    lr_unit="step",
    clip_gradient=None,
)

FAMILY = ModelFamily(
    name="saliency",
    summary="train a TASED-Net saliency model, which predicts where people look",
    model_class="kinoray.models.tased.model.TASED",
    presets={"small": _SMALL, "dhf1k": _DHF1K},
)
