#!/usr/bin/env python
"""Train a spatial stream, a temporal stream, and then their fusion: `kinoray train fusion`."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from kinoray.command import command
from kinoray.errors import require
from training.engine.entry import Entry
from training.tasks.settings import ClassifierTraining

STREAMS: tuple[Literal["spatial", "temporal"], ...] = ("spatial", "temporal")
FUSION_ONLY = (
    "fusion",
    "fuse_at",
    "over_time",
    "keep_temporal",
    "fusion_init",
    "fusion_epochs",
    "fusion_lr",
    "train_towers",
)


@dataclass(frozen=True, kw_only=True)
class Settings(ClassifierTraining):
    """Train a two-stream classifier: a tower on RGB frames, one on stacks of flow, and then both, fused.

    Presets: small, ucf101, hmdb51. The defaults below are the chosen preset's.
    """

    only: Literal["spatial", "temporal"] | None = None
    """Train this stream alone."""
    spatial: str | None = None
    """A trained spatial stream, such as RUN/spatial, to use in place of training one."""
    temporal: str | None = None
    """A trained temporal stream."""

    arch: str = "vgg16"
    """The towers: vgg16, vggm, or one of timm's ResNets."""
    temporal_arch: str | None = None
    """Another tower for flow."""
    weights: str = "imagenet"
    """The towers' first weights: imagenet (downloaded once), none, a file, or a run or stream on other data."""
    temporal_weights: str | None = None
    """Other first weights for flow."""
    stream_chunks: int = 1
    """Chunks in a single stream's training clip."""

    fusion: Literal["conv", "sum", "max", "concat", "bilinear", "average"] = "conv"
    """How the towers' maps become one. average takes the mean of their predictions, and trains nothing."""
    fuse_at: tuple[str, ...] = ("relu5",)
    """One or more of relu1 to relu5, fc6, fc7 and fc8."""
    over_time: Literal["2d-pool", "3d-pool", "3d-conv"] | None = None
    """Average the chunks' predictions; pool their maps; or also convolve over them. By default the last that fits."""
    keep_temporal: bool = True
    """The temporal tower goes on past the fusion, to a head and a loss of its own."""
    fusion_init: Literal["identity", "random"] = "identity"
    """The fusion starts as a weighted sum of the towers, or from nothing."""
    fusion_epochs: int | None = None
    """The fusion trains for this many, if they are fewer than the streams' --epochs."""
    fusion_lr: float | None = None
    """By default the streams' --lr."""
    train_towers: bool = False
    """Gradients go all the way, in place of stopping at the fusion."""

    num_chunks: int = 5
    """In a clip. A chunk is a frame and the ten flow fields around it."""
    sampling: Literal["strided", "sparse"] = "strided"
    """Chunks lie a stride apart, or one in each of equal segments of the video."""
    strides: tuple[int, int] = (5, 15)
    """The least and the most frames between chunks in training. Tests take the most."""
    crop_size: int = 224
    """The side of a training crop."""
    crop_jitter: float = 0.25
    """A crop's width and height each vary by this share."""
    crop_places: Literal["border", "anywhere"] = "border"
    """Crops keep near the frame's border, except for a single vgg16; or they lie anywhere."""
    dropout: float = 0.85
    """In the spatial stream, and once fused."""
    temporal_dropout: float = 0.9
    """In the temporal stream, while it trains alone."""

    def check(self) -> None:
        super().check()
        self.require_range("fusion_epochs", 1)
        self.require_range("fusion_lr", 0, 2**63)
        self.require_range("num_chunks stream_chunks", 1, 65)
        self.require_range("crop_size", 16, 1025)
        self.require_range("dropout temporal_dropout crop_jitter", 0, 1)
        require(1 <= self.strides[0] <= self.strides[1] < 2**31, "--strides takes the least and the most, from 1.")
        require(not (self.only and (self.spatial or self.temporal)), "--only trains one stream, and reuses none.")

    def idle(self) -> list[tuple[str, bool, str]]:
        return [
            *super().idle(),
            ("strides", self.sampling != "strided", "without --sampling strided"),
            ("fuse_at", self.fusion == "average", "with --fusion average"),
            ("label_smoothing", self.fusion == "bilinear" and bool(self.spatial and self.temporal), "in an SVM"),
            (" ".join(FUSION_ONLY), bool(self.only), "with --only"),
        ]

    def for_fusion(self) -> Settings:
        epochs = min(self.epochs, self.fusion_epochs or self.epochs)
        return replace(self, epochs=epochs, lr=self.lr if self.fusion_lr is None else self.fusion_lr)


def small() -> Settings:
    """Learns from a few hundred clips, on two cores, in minutes."""
    return Settings(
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


def ucf101() -> Settings:
    """Also HMDB51's. The published results on that start from UCF101's temporal stream, as --temporal-weights."""
    schedule = Settings(lr=0.001, lr_type="plateau", plateau=3, patience=10, eval_freq=5, epochs=400)
    return replace(schedule, batch_size=96, weight_decay=5e-4, flip=True)


PRESETS = {"small": small, "ucf101": ucf101, "hmdb51": ucf101}


def stream_runs(settings: Settings) -> dict[str, Settings]:
    """The streams that this would train, as runs that are the same for every fusion of them."""
    preset = PRESETS[settings.preset]()
    plain = replace(settings, spatial=None, temporal=None, **{name: getattr(preset, name) for name in FUSION_ONLY})
    return {name: replace(plain, only=name) for name in STREAMS if not (settings.only or getattr(settings, name))}


def train(settings: Settings) -> dict[str, Any]:
    """torch is imported only here, so that --help answers at once."""
    from training.engine.run import Run
    from training.fusion_stages import Stages

    run = Run.open("fusion", settings)
    stages = Stages(settings, run.dataset)
    if settings.only:
        return replace(run, stage=settings.only).train(stages.stream(settings.only, run.folder))

    summaries, streams = {}, {name: getattr(settings, name) for name in STREAMS}
    with run.in_stages() as train_stage:
        for name in STREAMS:
            if not streams[name]:
                summaries[name] = train_stage(name, stages.stream(name, run.folder / name))
                streams[name] = summaries[name]["run"]
        return train_stage("fusion", stages.fusion(streams["spatial"], streams["temporal"], run.folder)) | summaries


def _require_runnable(settings: Settings) -> None:
    from training.fusion_stages import require_runnable

    require_runnable(settings)


ENTRY = Entry("fusion", PRESETS, train, _require_runnable)
main = command(ENTRY.run)

if __name__ == "__main__":
    main()
