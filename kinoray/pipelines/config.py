"""The options of `kinoray preprocess`, and how they combine with those of an existing dataset."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from kinoray.annotations.layouts import LAYOUTS, LayoutName
from kinoray.annotations.listing import VideoListing
from kinoray.config.options import CommandConfig, option
from kinoray.console import print_warning
from kinoray.data.sampling import StoredSampling
from kinoray.data.schema import MAX_SEGMENTS, Manifest, SplitOptions
from kinoray.errors import format_changed_options, format_option_name, require
from kinoray.storage import StoragePath
from kinoray.video.decoder_process import DECODER_TIMEOUT_SECONDS
from kinoray.video.frame_config import MAX_FPS, MAX_SIDE, FlowMethod, FrameConfig

DEFAULT_NUM_SEGMENTS = 8
MAX_FOLDS = 100

_ANNOTATION_GROUP = "Annotations"
_SPLIT_GROUP = "Automatic split"
_FRAME_GROUP = "Stored frames"


def _format_inherited_default(default: object) -> str:
    return f"{default}, or the existing dataset's value"


@dataclass(frozen=True, kw_only=True)
class PreprocessConfig(CommandConfig):
    """Decode videos once into a dataset of Arrow shards. Run it again to resume, update the dataset or add flow."""

    source: str = option(
        "data/videos", "Directory of the videos: a local path, or an s3:// or gs:// URI.", positional=True
    )
    out: str = option("data/shards", "Output directory of the dataset.", metavar="DIRECTORY")

    labels: str | None = option(
        None,
        "Label file, or a directory of label files.",
        group=_ANNOTATION_GROUP,
        metavar="PATH",
        default_hint="label files in SOURCE, or else its subdirectory names",
    )
    layout: LayoutName | None = option(
        None, "Annotation format.", group=_ANNOTATION_GROUP, default_hint="detected automatically"
    )
    classes: str | None = option(
        None,
        "File with one class name per line. It sets the class order, and maps numeric labels to names.",
        group=_ANNOTATION_GROUP,
        metavar="FILE",
    )
    gaze_sigma: float | None = option(
        None,
        "Standard deviation, in source video pixels, of the Gaussian that turns eye-tracker fixations into saliency "
        "maps.",
        group=_ANNOTATION_GROUP,
        metavar="PIXELS",
        default_hint=_format_inherited_default("12.74 × width / 640"),
    )

    val_fraction: float | None = option(
        None,
        "Fraction of the videos to validate on, if the source defines no val split.",
        group=_SPLIT_GROUP,
        ge=0,
        lt=1,
        default_hint=_format_inherited_default(SplitOptions.val_fraction),
    )
    test_fraction: float | None = option(
        None,
        "Fraction of the videos to hold out for testing, if the source defines no test split.",
        group=_SPLIT_GROUP,
        ge=0,
        lt=1,
        default_hint=_format_inherited_default(0),
    )
    num_folds: int | None = option(
        None,
        "Number of cross-validation folds, instead of --val-fraction. Other commands select one with --fold.",
        group=_SPLIT_GROUP,
        ge=1,
        le=MAX_FOLDS,
        default_hint=_format_inherited_default(SplitOptions.num_folds),
    )
    split_seed: int | None = option(
        None,
        "Seed of the automatic split.",
        group=_SPLIT_GROUP,
        ge=0,
        default_hint=_format_inherited_default(SplitOptions.split_seed),
    )
    resplit: bool = option(
        False,
        "Discard the dataset's automatic split, and publish a new version with a fresh one.",
        group=_SPLIT_GROUP,
    )

    sampling: StoredSampling | None = option(
        None,
        "Store all frames, or only the test frames of one sampling protocol and a few training clips.",
        group=_FRAME_GROUP,
        default_hint=_format_inherited_default("all"),
    )
    num_segments: int | None = option(
        None,
        "Number of frames per clip, if --sampling is not all.",
        group=_FRAME_GROUP,
        ge=1,
        le=MAX_SEGMENTS,
        default_hint=_format_inherited_default(DEFAULT_NUM_SEGMENTS),
    )
    short_side: int | None = option(
        None,
        "Downscale larger frames to this short side. Smaller frames are not upscaled.",
        group=_FRAME_GROUP,
        ge=1,
        le=MAX_SIDE,
        metavar="PIXELS",
        default_hint=_format_inherited_default(FrameConfig.short_side),
    )
    fps: float | None = option(
        None,
        "Resample to this frame rate, using the frames' timestamps.",
        group=_FRAME_GROUP,
        gt=0,
        le=MAX_FPS,
        default_hint=_format_inherited_default("each video's frame rate"),
    )
    jpeg_quality: int | None = option(
        None,
        "JPEG quality of the stored frames and flow.",
        group=_FRAME_GROUP,
        ge=1,
        le=100,
        default_hint=_format_inherited_default(FrameConfig.jpeg_quality),
    )
    flow: FlowMethod | None = option(
        None,
        "Optical flow method: dis is fast, tvl1 is the method of the papers, and given reads precomputed flow images "
        "from frame directories.",
        group=_FRAME_GROUP,
        default_hint=_format_inherited_default(FrameConfig.flow),
    )

    stall_seconds: float = option(
        DECODER_TIMEOUT_SECONDS,
        "Decoder timeout: a video fails if its decoder produces no output for this long.",
        gt=0,
        metavar="SECONDS",
    )
    json: bool = option(False, "Print the summary as JSON.")


@dataclass(frozen=True)
class StorageConfig:
    """Which images a dataset stores for each video. The fields are those of `Manifest`."""

    frame_config: FrameConfig
    sampling: StoredSampling
    num_segments: int | None


def resolve_annotation_options(config: PreprocessConfig, previous: Manifest | None) -> dict[str, Any]:
    """Return the annotation options that are in effect, as keyword arguments for `list_videos`.

    If the `previous` version of the dataset has the same source, it supplies each option that `config` omits,
    unless `config` makes that option obsolete.
    """
    given = _get_given_options(config, ["layout", "gaze_sigma"])
    if config.labels:
        given["labels"] = StoragePath.parse(config.labels).uri
    if config.classes:
        given["classes"] = StoragePath.parse(config.classes).uri
    if previous is None or previous.source != StoragePath.parse(config.source).uri:
        return given

    inherited = dict(previous.annotation_options)
    if config.labels and given["labels"] != inherited.get("labels"):
        inherited.pop("layout", None)
    if config.layout and not LAYOUTS[config.layout].accepts_labels:
        inherited.pop("labels", None)
    return inherited | given


def resolve_storage_config(config: PreprocessConfig, listing: VideoListing, previous: Manifest | None) -> StorageConfig:
    """Return how the videos of `listing` are to be stored.

    The `previous` version of the dataset supplies each option that `config` omits. An option that `config` gives must
    equal the previous value, except that flow can be added.
    """
    given = _get_given_options(config, ["short_side", "fps", "jpeg_quality", "flow", "sampling", "num_segments"])
    inherited = _get_storage_options(previous) if previous else {}
    frame_options = inherited | given
    sampling = frame_options.pop("sampling", "all")
    num_segments = frame_options.pop("num_segments", None) or DEFAULT_NUM_SEGMENTS
    if sampling == "all":
        num_segments = None
        if given.pop("num_segments", None):
            print_warning("--num-segments has no effect with --sampling all. Pass it to `kinoray train` instead.")
        if all(record.entry.has_flow for record in listing.records):
            frame_options.setdefault("flow", "given")

    if previous:
        if previous.frame_config.flow == "none":
            given.pop("flow", None)
        changes = format_changed_options(inherited, given)
        require(not changes, f"{config.out} was created with different options: {changes}. Use a different --out.")

    frame_config = FrameConfig(**frame_options)
    if sampling != "all":
        require(
            frame_config.flow == "none",
            f"--flow {frame_config.flow} requires every frame. Use --sampling all instead of --sampling {sampling}.",
        )
        require(
            not any(record.gaze for record in listing.records),
            f"Gaze annotations require every frame. Use --sampling all instead of --sampling {sampling}.",
        )
    return StorageConfig(frame_config, sampling, num_segments)


def resolve_split_options(config: PreprocessConfig, listing: VideoListing, previous: Manifest | None) -> SplitOptions:
    """Return the options for the splits that `listing` does not define.

    The `previous` version of the dataset supplies each option that `config` omits. An option that `config` gives must
    equal the previous value unless `config.resplit` is set, and must not override a split that `listing` defines.
    """
    given = _get_given_options(config, [option_field.name for option_field in fields(SplitOptions)])
    inherited = previous.split_options if previous else SplitOptions()
    options = replace(inherited, **given)

    # A split that the source defines leaves no choice for the options that would create it.
    source_splits = listing.held_out_splits
    names_by_split = {"val": ["val_fraction", "num_folds"], "test": ["test_fraction"]}
    if listing.fold_count > 1:
        names_by_split["val"].append("test_fraction")
    for split in sorted(source_splits):
        for name in names_by_split[split]:
            default = getattr(SplitOptions, name)
            require(
                given.get(name, default) == default,
                f"{format_option_name(name)} does not apply, because {listing.source} defines its own {split} split. "
                "Omit the option, or remove that split from the source.",
            )
            options = replace(options, **{name: default})

    require(
        options.num_folds == 1 or "val_fraction" not in given,
        f"--val-fraction does not apply with --num-folds {options.num_folds}, where each video is in the val split of "
        "one fold. Omit it, or use --num-folds 1.",
    )
    require(
        "val" in source_splits or options.num_folds > 1 or options.val_fraction + options.test_fraction < 1,
        f"--val-fraction {options.val_fraction} and --test-fraction {options.test_fraction} leave no training videos. "
        "Their sum must be less than 1.",
    )
    if previous and not config.resplit:
        changes = format_changed_options(asdict(inherited), given)
        require(
            not changes,
            f"{config.out} was split with different options: {changes}. Add --resplit to publish a new version with a "
            "fresh split.",
        )
    return options


def _get_given_options(config: PreprocessConfig, names: list[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(config, name)) is not None}


def _get_storage_options(manifest: Manifest) -> dict[str, Any]:
    return asdict(manifest.frame_config) | {"sampling": manifest.sampling, "num_segments": manifest.num_segments}
