"""The options, presets and architecture config of two-stream fusion classifiers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from kinoray.config.options import get_options, option
from kinoray.config.train import DATA, MODEL, RUN, ClassifierTrainConfig, TrainConfig
from kinoray.errors import require
from kinoray.models.constants import IMAGENET_MEAN, IMAGENET_STD
from kinoray.models.family import ModelFamily

StreamName = Literal["spatial", "temporal"]
FusionMethod = Literal["conv", "sum", "max", "concat", "bilinear", "average"]
TemporalFusion = Literal["2d-pool", "3d-pool", "3d-conv"]

STREAM_NAMES: tuple[StreamName, ...] = ("spatial", "temporal")
STREAM_INPUTS: dict[StreamName, Literal["rgb", "flow"]] = {"spatial": "rgb", "temporal": "flow"}

# The names of a tower's layers, in order. They are the paper's names for VGG layers.
CONV_LAYERS = ("relu1", "relu2", "relu3", "relu4", "relu5")
TOWER_LAYERS = (*CONV_LAYERS, "pool5", "fc6", "fc7", "fc8")

FUSION = "Fusion stage"  # the --help heading of the options that do not affect the training of a single stream


@dataclass(frozen=True, kw_only=True)
class TwoStreamConfig:
    """The architecture of a two-stream model, or of one of its streams."""

    num_classes: int
    spatial: str | None = None  # the architecture of each tower; a single stream has only one
    temporal: str | None = None
    crop_size: int = 224
    dropout: float = 0.85
    fusion: FusionMethod = "average"
    fuse_at: Sequence[str] = ()
    over_time: TemporalFusion = "2d-pool"
    keep_temporal: bool = True  # whether the temporal tower continues past the last fusion, to a second head
    identity_start: bool = True  # whether fusion layers are initialized as a weighted sum of the towers
    multi_label: bool = False
    mean: Sequence[float] = IMAGENET_MEAN  # the RGB normalization that the spatial tower's weights expect
    std: Sequence[float] = IMAGENET_STD

    def __post_init__(self) -> None:
        layer_names = [name for name in TOWER_LAYERS if name in self.fuse_at and name != "pool5"]
        require(
            layer_names == list(self.fuse_at) and bool(layer_names) == (self.fusion != "average"),
            "--fuse-at takes one or more of relu1 to relu5, fc6, fc7 and fc8, in that order, "
            f"not [{', '.join(self.fuse_at)}].",
        )
        require(
            self.over_time != "3d-conv" or (self.fusion == "conv" and layer_names[0] in CONV_LAYERS),
            "--over-time 3d-conv needs --fusion conv at one of relu1 to relu5.",
        )
        require(
            self.fusion != "bilinear" or (len(layer_names) == 1 and layer_names[0] in CONV_LAYERS),
            "--fusion bilinear needs exactly one of relu1 to relu5 as --fuse-at.",
        )
        require(
            self.fusion != "concat" or layer_names[0] != "fc8",
            "--fusion concat cannot fuse at fc8, because no later layer could read the concatenation.",
        )

    @property
    def tower_archs(self) -> dict[StreamName, str]:
        """The architecture of each tower that the model has."""
        archs = zip(STREAM_NAMES, (self.spatial, self.temporal), strict=True)
        return {stream_name: arch for stream_name, arch in archs if arch}

    @property
    def last_temporal_layer(self) -> str | None:
        """The layer at which the temporal tower is fused for the last time and ends, or None if it has a head."""
        if self.fuse_at and (not self.keep_temporal or self.fusion == "bilinear"):
            return self.fuse_at[-1]
        return None


@dataclass(frozen=True, kw_only=True)
class TwoStreamTrainConfig(ClassifierTrainConfig):
    """Train a two-stream classifier in three stages: an RGB tower, an optical flow tower, and then their fusion."""

    only: StreamName | None = option(None, "Train only this stream, and no fusion.", group=RUN)
    spatial: str | None = option(
        None, "Use this trained spatial stream, such as RUN/spatial, and skip its stage.", group=RUN, metavar="MODEL"
    )
    temporal: str | None = option(
        None, "Use this trained temporal stream, such as RUN/temporal, and skip its stage.", group=RUN, metavar="MODEL"
    )

    arch: str = option("vgg16", "Tower architecture: vgg16, vggm, or a ResNet from timm.", group=MODEL, metavar="NAME")
    temporal_arch: str | None = option(
        None, "Architecture of the temporal tower.", group=MODEL, metavar="NAME", default_hint="--arch"
    )
    weights: str = option(
        "imagenet",
        "Pretrained tower weights: imagenet (downloaded once), none, a file, "
        "or a run or stream that was trained on other data.",
        group=MODEL,
        metavar="SOURCE",
    )
    temporal_weights: str | None = option(
        None, "Pretrained weights of the temporal tower.", group=MODEL, metavar="SOURCE", default_hint="--weights"
    )
    stream_chunks: int = option(1, "Number of chunks in a training clip of a single stream.", group=DATA, ge=1, le=64)

    fusion: FusionMethod = option(
        "conv",
        "How the towers' feature maps are combined. average takes the mean of their predictions and trains nothing.",
        group=FUSION,
    )
    fuse_at: tuple[str, ...] = option(
        ("relu5",), "Layers to fuse at: one or more of relu1 to relu5, fc6, fc7 and fc8.", group=FUSION, metavar="LAYER"
    )
    over_time: TemporalFusion | None = option(
        None,
        "Temporal fusion: average the chunks' predictions, max-pool their feature maps, "
        "or apply a 3-D convolution before that pooling.",
        group=FUSION,
        default_hint="the last of these that --fusion and --fuse-at allow",
    )
    keep_temporal: bool = option(
        True, "Continue the temporal tower past the fusion, with a separate head and loss.", group=FUSION
    )
    fusion_init: Literal["identity", "random"] = option(
        "identity", "Initialize the fusion layer as a weighted sum of the towers, or randomly.", group=FUSION
    )
    fusion_epochs: int | None = option(
        None, "Number of epochs of the fusion stage, at most --epochs.", group=FUSION, ge=1, default_hint="--epochs"
    )
    fusion_lr: float | None = option(
        None, "Base learning rate of the fusion stage.", group=FUSION, ge=0, default_hint="--lr"
    )
    train_towers: bool = option(
        False, "Also train the layers below the fusion, which are otherwise frozen.", group=FUSION
    )

    num_chunks: int = option(
        5, "Number of chunks in a clip. A chunk is one frame and the 10 flow fields around it.", group=DATA, ge=1, le=64
    )
    sampling: Literal["strided", "sparse"] = option(
        "strided", "Sample chunks at a fixed stride, or one from each of equal segments of the video.", group=DATA
    )
    strides: tuple[int, int] = option(
        (5, 15),
        "Minimum and maximum number of frames between chunks in training. Testing uses the maximum.",
        group=DATA,
        ge=1,
        lt=2**31,
    )
    crop_size: int = option(224, "Height and width of a training crop, in pixels.", group=DATA, ge=16, le=1024)
    crop_jitter: float = option(
        0.25, "Fraction by which the width and the height of a training crop vary.", group=DATA, ge=0, lt=1
    )
    crop_places: Literal["border", "anywhere"] = option(
        "border",
        "Position of training crops: near the frame's border (except for a single vgg16 stream), or anywhere.",
        group=DATA,
    )
    dropout: float = option(
        0.85, "Dropout probability in the spatial stream and in the fused model.", group=MODEL, ge=0, lt=1
    )
    temporal_dropout: float = option(
        0.9, "Dropout probability in the temporal stream while it trains alone.", group=MODEL, ge=0, lt=1
    )

    def validate(self) -> None:
        super().validate()
        min_stride, max_stride = self.strides
        require(min_stride <= max_stride, f"--strides takes the minimum first, not {min_stride} {max_stride}.")
        require(
            not (self.only and (self.spatial or self.temporal)),
            "--only trains a single stream, so it cannot be combined with --spatial or --temporal.",
        )

    def get_unused_options(self) -> dict[str, str]:
        unused = super().get_unused_options()
        if self.sampling != "strided":
            unused["strides"] = "without --sampling strided"
        if self.fusion == "average":
            unused["fuse_at"] = "with --fusion average"
        if self.fusion == "bilinear" and self.spatial and self.temporal:
            unused["label_smoothing"] = "in an SVM"
        if self.only:
            unused |= dict.fromkeys(self._get_fusion_option_names(), "with --only")
        return unused

    @property
    def is_multi_stage(self) -> bool:
        return self.only is None

    def get_shared_stages(self) -> dict[str, TrainConfig]:
        """Return the configs of the streams to train. Their fusion options are reset, so all fusions share them."""
        if self.only:
            return {}
        preset = FAMILY.presets[self.preset]
        fusion_defaults = {name: getattr(preset, name) for name in self._get_fusion_option_names()}
        return {
            stream_name: replace(self, only=stream_name, spatial=None, temporal=None, **fusion_defaults)
            for stream_name in STREAM_NAMES
            if not self.get_trained_stream(stream_name)
        }

    @property
    def stream_names(self) -> tuple[StreamName, ...]:
        """The streams of the model that this run produces."""
        return (self.only,) if self.only else STREAM_NAMES

    def get_trained_stream(self, stream_name: StreamName) -> str | None:
        """Return the location of the trained model to reuse for `stream_name`, or None if that stream is to train."""
        return self.spatial if stream_name == "spatial" else self.temporal

    def get_tower_arch(self, stream_name: StreamName) -> str:
        """Return the tower architecture that the options select for `stream_name`."""
        if stream_name == "temporal" and self.temporal_arch:
            return self.temporal_arch
        return self.arch

    def get_tower_weights(self, stream_name: StreamName) -> str:
        """Return the source of the pretrained weights for `stream_name`."""
        if stream_name == "temporal" and self.temporal_weights:
            return self.temporal_weights
        return self.weights

    def create_fusion_stage_config(self) -> TwoStreamTrainConfig:
        """Return this config with the epoch count and the learning rate of the fusion stage."""
        epochs = min(self.epochs, self.fusion_epochs or self.epochs)
        return replace(self, epochs=epochs, lr=self.lr if self.fusion_lr is None else self.fusion_lr)

    def create_stream_model_config(self, stream_name: StreamName, num_classes: int) -> TwoStreamConfig:
        """Return the architecture of the single stream `stream_name`, for `num_classes` classes."""
        arch = self.get_tower_arch(stream_name)
        model_config = TwoStreamConfig(num_classes=num_classes, crop_size=self.crop_size)
        if stream_name == "spatial":
            return replace(model_config, spatial=arch, dropout=self.dropout)
        return replace(model_config, temporal=arch, dropout=self.temporal_dropout)

    def create_fused_model_config(self, spatial_arch: str, temporal_arch: str, num_classes: int) -> TwoStreamConfig:
        """Return the architecture that fuses a `spatial_arch` and a `temporal_arch` tower, for `num_classes`."""
        fuse_at = () if self.fusion == "average" else self.fuse_at
        return TwoStreamConfig(
            num_classes=num_classes,
            spatial=spatial_arch,
            temporal=temporal_arch,
            crop_size=self.crop_size,
            dropout=self.dropout,
            fusion=self.fusion,
            fuse_at=fuse_at,
            over_time=self.over_time or _select_temporal_fusion(self.fusion, fuse_at),
            keep_temporal=self.keep_temporal,
            identity_start=self.fusion_init == "identity",
        )

    def _get_fusion_option_names(self) -> list[str]:
        return [name for name, info in get_options(self).items() if info.group == FUSION]


def _select_temporal_fusion(fusion: FusionMethod, fuse_at: Sequence[str]) -> TemporalFusion:
    """Return the most accurate temporal fusion, according to the paper, that the arguments allow."""
    if fusion == "conv" and fuse_at and fuse_at[0] in CONV_LAYERS:
        return "3d-conv"
    if any(layer_name != "fc8" for layer_name in fuse_at):
        return "3d-pool"
    return "2d-pool"


# Learns from a few hundred clips in minutes, on two CPU cores.
_SMALL = TwoStreamTrainConfig(
    arch="resnet18",
    crop_size=112,
    crop_jitter=0.125,
    crop_places="anywhere",
    sampling="sparse",
    stream_chunks=3,
    epochs=24,
    fusion_epochs=5,
    eval_freq=12,
    batch_size=16,
    lr=0.005,
    fusion_lr=0.002,
    lr_type="cos",
    warmup_epochs=2,
    weight_decay=5e-4,
    dropout=0.3,
    temporal_dropout=0.3,
    sync_bn=True,
)

# The published HMDB51 results start from the UCF101 temporal stream, which is passed as --temporal-weights.
_UCF101 = TwoStreamTrainConfig(
    lr=0.001,
    lr_type="plateau",
    plateau=3,
    patience=10,
    eval_freq=5,
    epochs=400,
    batch_size=96,
    weight_decay=5e-4,
    flip=True,
)

FAMILY = ModelFamily(
    name="fusion",
    summary="train a two-stream classifier on RGB frames and optical flow",
    model_class="kinoray.models.two_stream.model.TwoStream",
    presets={"small": _SMALL, "ucf101": _UCF101, "hmdb51": _UCF101},
)
