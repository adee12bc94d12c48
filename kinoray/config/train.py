"""The training options that all model families share. Each family's config.py adds its own."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from kinoray.config.options import CommandConfig, get_options, option
from kinoray.errors import require

Precision = Literal["auto", "fp32", "bf16", "fp16"]

# The headings in --help.
RUN = "Run"
MODEL = "Model"
DATA = "Data and augmentation"
OPTIMIZATION = "Optimization"
VALIDATION = "Validation"
RESOURCES = "Resources and fault tolerance"
LOGGING = "Logging and output"

_BEST_METRIC_HELP = "Validation metric that selects the best model, and that --patience and --lr-type plateau monitor."


def _runtime_option(default: Any, help: str, **details: Any) -> Any:
    """Declare an option that affects where and how a run executes, but not what it learns."""
    return option(default, help, is_hyperparameter=False, **details)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(CommandConfig):
    """Train a model."""

    # Options that are newer than some stored runs. `get_hyperparameters` omits them while they have their defaults.
    _added_options: ClassVar[tuple[str, ...]] = ("best_metric",)

    data: str = _runtime_option(
        "data/shards", "Dataset directory, written by `kinoray preprocess`.", group=RUN, metavar="DATASET"
    )
    out: str | None = _runtime_option(
        None,
        "Run directory. Repeating the command resumes the run there.",
        group=RUN,
        metavar="DIRECTORY",
        default_hint="runs/<family>-<digest of the options and the dataset>",
    )
    preset: str = _runtime_option("small", "Named set of default options.", group=RUN, metavar="NAME")
    config: str | None = _runtime_option(
        None,
        "YAML file of options. Command-line flags override the file, which overrides the preset.",
        group=RUN,
        metavar="FILE",
    )

    epochs: int = option(50, "Number of passes over the training videos.", group=OPTIMIZATION, ge=1)
    steps_per_epoch: int | None = option(
        None, "Number of optimizer steps in an epoch. With None, an epoch is one pass.", group=OPTIMIZATION, ge=1
    )
    batch_size: int = option(64, "Global batch size in clips, summed over all workers.", group=OPTIMIZATION, ge=1)
    optimizer: Literal["sgd", "adamw"] = option(
        "sgd", "Optimizer. AdamW needs about a tenth of SGD's learning rate.", group=OPTIMIZATION
    )
    lr: float = option(0.01, "Base learning rate.", group=OPTIMIZATION, ge=0)
    lr_type: Literal["step", "cos", "plateau"] = option(
        "step",
        "Learning-rate schedule: divide by 10 at each of --lr-steps, decay to zero along a cosine, "
        "or divide by 10 on a plateau.",
        group=OPTIMIZATION,
    )
    lr_steps: tuple[float, ...] = option(
        (20, 40), "Milestones of the step schedule, counted in --lr-unit.", group=OPTIMIZATION
    )
    lr_unit: Literal["epoch", "step"] = option("epoch", "Unit of --lr-steps.", group=OPTIMIZATION)
    plateau: int = option(
        2,
        "Number of validations without improvement that make a plateau. The learning rate drops at most twice.",
        group=OPTIMIZATION,
        ge=1,
    )
    warmup_epochs: float = option(0, "Number of epochs of linear learning-rate warmup.", group=OPTIMIZATION, ge=0)
    momentum: float = option(0.9, "SGD's momentum, or AdamW's beta1.", group=OPTIMIZATION, ge=0, lt=1)
    weight_decay: float = option(
        1e-4, "Weight decay. Biases and normalization layers have none.", group=OPTIMIZATION, ge=0, aliases=["--wd"]
    )
    clip_gradient: float | None = option(
        20,
        "Maximum gradient norm. None disables gradient clipping.",
        group=OPTIMIZATION,
        gt=0,
        le=math.inf,
        aliases=["--gd"],
    )
    sync_bn: bool = option(False, "Synchronize BatchNorm statistics across workers.", group=OPTIMIZATION)
    eval_freq: int = option(1, "Validate every N epochs, and after the last epoch.", group=VALIDATION, ge=1)
    patience: int | None = option(
        None, "Stop early after this many validations without improvement.", group=VALIDATION, ge=1
    )
    precision: Precision = option(
        "auto",
        "fp32, or mixed precision. auto selects bf16 where the hardware supports it, "
        "otherwise fp16 on a GPU and fp32 on a CPU.",
        group=OPTIMIZATION,
    )
    seed: int = option(0, "Random seed for weight initialization, sampling and augmentation.", group=RUN, ge=0)
    fold: int = option(
        1,
        "Fold of the dataset to use: 1 to 3 for UCF101 and HMDB51, or up to the --num-folds of `kinoray preprocess`.",
        group=DATA,
        ge=1,
    )

    num_workers: int | None = _runtime_option(
        None,
        "Number of data-parallel workers.",
        group=RESOURCES,
        ge=1,
        default_hint="one per GPU, or one with all CPU cores",
    )
    min_workers: int | None = _runtime_option(
        None, "Elastic training: continue with as few as N workers while nodes are unavailable.", group=RESOURCES, ge=1
    )
    cpus_per_worker: int | None = _runtime_option(
        None,
        "Number of CPU cores for each worker.",
        group=RESOURCES,
        ge=1,
        default_hint="a node's cores divided among its GPUs or workers",
    )
    restarts: int = _runtime_option(
        3, "Maximum number of restarts from the last checkpoint after a worker dies or hangs.", group=RESOURCES, ge=0
    )
    stall_minutes: float = _runtime_option(
        10, "Timeout for one step, after which the workers restart.", group=RESOURCES, ge=0.1, lt=10_000
    )
    accumulate: int = _runtime_option(
        1,
        "Gradient accumulation: split each worker's batch into N micro-batches to save memory.",
        group=OPTIMIZATION,
        ge=1,
    )
    loader_threads: int | None = _runtime_option(
        None,
        "Number of data-loading threads in each worker.",
        group=RESOURCES,
        ge=1,
        aliases=["-j"],
        default_hint="one per core",
    )
    cache_gb: float = _runtime_option(
        0, "Size in GB of each node's disk cache for a dataset in object storage.", group=RESOURCES, ge=0
    )
    log_every: int = _runtime_option(10, "Log training metrics every N steps.", group=LOGGING, ge=1)
    checkpoint_minutes: float = _runtime_option(
        5, "Minutes between checkpoints. Every epoch also ends with one.", group=RESOURCES, ge=0
    )
    experiment: str = _runtime_option("kinoray", "MLflow experiment name.", group=LOGGING, metavar="NAME")
    name: str | None = _runtime_option(
        None, "MLflow run name.", group=LOGGING, metavar="NAME", default_hint="the options that differ from the preset"
    )
    parent_run: str | None = _runtime_option(
        None, "ID of the MLflow run to nest this run under.", group=LOGGING, metavar="ID"
    )
    dry_run: bool = _runtime_option(False, "Validate and print the options without training.", group=LOGGING)
    json: bool = _runtime_option(False, "Print the summary, or with --dry-run the options, as JSON.", group=LOGGING)

    def validate(self) -> None:
        super().validate()
        if self.min_workers and self.num_workers:
            require(
                self.min_workers <= self.num_workers,
                f"--min-workers {self.min_workers} must not exceed --num-workers {self.num_workers}.",
            )
        self.check_batch_size(self.num_workers or 1)

    def check_batch_size(self, worker_count: int) -> None:
        """Raise `UserError` if the batch is too small to split among `worker_count` workers."""
        require(
            self.batch_size >= worker_count * self.accumulate,
            f"--batch-size {self.batch_size} is too small for --num-workers {worker_count} with --accumulate "
            f"{self.accumulate}. Lower those, or raise --batch-size.",
        )

    def get_unused_options(self) -> dict[str, str]:
        """Return the options that have no effect in this config, each with a reason such as "without --shift"."""
        unused: dict[str, str] = {}
        if self.lr_type != "step":
            unused |= dict.fromkeys(["lr_steps", "lr_unit"], "without --lr-type step")
        elif self.lr_unit == "epoch" and min(self.lr_steps, default=0) >= self.epochs:
            unused["lr_type"] = "without --lr-steps below --epochs"
        if self.lr_type != "plateau":
            unused["plateau"] = "without --lr-type plateau"
        return unused

    def get_hyperparameters(self, *, include_defaults: bool = False) -> dict[str, Any]:
        """Return the options that determine what is learned, as JSON values.

        They are stored in run.json, and their digest names run and trial directories. To keep those names stable,
        `_added_options` that have their defaults are omitted unless `include_defaults` is set.
        """
        names = [name for name, info in get_options(self).items() if info.is_hyperparameter]
        if not include_defaults:
            names = [
                name
                for name in names
                if name not in self._added_options or getattr(self, name) != getattr(type(self), name)
            ]
        return {name: _normalize_value(getattr(self, name)) for name in names}

    @property
    def source_model(self) -> str | None:
        """The model to fine-tune, if it determines some options. See `VideoModel.get_inherited_options`."""
        return None

    @property
    def is_multi_stage(self) -> bool:
        """Whether each stage of `VideoModel.create_stages` is tracked as a nested MLflow run."""
        return False

    def get_shared_stages(self) -> dict[str, TrainConfig]:
        """Return the early stages that a sweep can train once and reuse in several trials.

        Each value is the config of a run that trains one stage alone. Its key is the option that takes that run's
        directory.
        """
        return {}


@dataclass(frozen=True, kw_only=True)
class ClassifierTrainConfig(TrainConfig):
    """Train a classifier."""

    flip: bool = option(
        False,
        "Flip half of the training clips horizontally. Where direction matters, leave it off or use --flip-pairs.",
        group=DATA,
    )
    flip_pairs: tuple[str, ...] = option(
        (),
        "Pairs of classes that a horizontal flip swaps, such as `left right`. Implies --flip for training.",
        group=DATA,
        metavar="CLASS",
    )
    balanced: bool = option(False, "Sample every class equally often.", group=DATA)
    label_smoothing: float = option(
        0, "Fraction of each target that is spread over all classes.", group=OPTIMIZATION, ge=0, lt=1
    )
    best_metric: Literal["auto", "top1", "top5", "mean_class", "macro_f1", "roc_auc", "map", "loss"] = option(
        "auto", f"{_BEST_METRIC_HELP} auto is top1, or map for multi-label data.", group=VALIDATION
    )


@dataclass(frozen=True, kw_only=True)
class SaliencyTrainConfig(TrainConfig):
    """Train a saliency model."""

    _added_options = ("best_metric", "fold")

    flip: bool = option(True, "Flip half of the training clips horizontally.", group=DATA)
    val_clips: int = option(
        2000, "Number of frames to validate on, evenly spaced over the validation videos.", group=VALIDATION, ge=1
    )
    best_metric: Literal["auto", "nss", "cc", "sim", "auc_judd", "auc_shuffled", "kld", "loss"] = option(
        "auto", f"{_BEST_METRIC_HELP} auto is loss.", group=VALIDATION
    )


def _normalize_value(value: Any) -> Any:
    """Convert tuples to lists and whole floats to integers, so that 20 and 20.0 have the same digest."""
    if isinstance(value, tuple):
        return [_normalize_value(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value
