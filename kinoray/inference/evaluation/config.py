"""The options of `kinoray evaluate` and `kinoray score`."""

import math
from dataclasses import dataclass
from typing import Literal

from kinoray.config.options import REQUIRED, CommandConfig, option
from kinoray.config.train import Precision
from kinoray.errors import UserError, pluralize, require

# The headings in --help.
DATA = "Data"
TEST_PROTOCOL = "Test protocol of classifiers"
ENSEMBLE = "Ensembles of classifiers"
SALIENCY_MODELS = "Saliency models"
OUTPUT = "Output"
RESOURCES = "Resources"


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(CommandConfig):
    """Evaluate a model on one split of a dataset. Several classifiers are evaluated as an ensemble."""

    models: tuple[str, ...] = option(
        REQUIRED,
        "Each is a run directory (which selects its best model), a model directory such as RUN/last, or an MLflow URI.",
        positional=True,
    )
    data: str = option("data/shards", "The dataset directory.", group=DATA, metavar="DATASET")
    split: Literal["train", "val", "test"] = option("val", "The split to evaluate on.", group=DATA)
    fold: int | None = option(
        None,
        "Which of the dataset's folds defines the split, counted from 1.",
        group=DATA,
        default_hint="the fold that the model was trained on",
    )
    sampling: Literal["sparse", "twice", "dense"] | None = option(
        None,
        "Temporal sampling for TSM: 1 clip per video (sparse), 2 (twice) or 10 (dense).",
        group=TEST_PROTOCOL,
        default_hint="the sampling used in training",
    )
    test_crops: Literal[1, 3, 5, 10] = option(
        1,
        "Crops per clip for TSM: the center (1), along the long side (3), the center and corners (5), or those five "
        "and their horizontal flips (10).",
        group=TEST_PROTOCOL,
    )
    full_res: bool = option(
        False,
        "For TSM, crop the whole short side of the frame: 256 pixels for a model trained on 224.",
        group=TEST_PROTOCOL,
    )
    test_clips: int = option(
        1,
        "Clips per video for two-stream models. The paper's 20 predictions are 10 clips and their flips.",
        group=TEST_PROTOCOL,
        ge=1,
        le=100,
    )
    test_flips: bool = option(
        False,
        "For two-stream models, also test on horizontally flipped clips. A model trained with --flip always does.",
        group=TEST_PROTOCOL,
    )
    scores: tuple[str, ...] = option(
        (),
        "CSV files of scores from other tools to add to the ensemble. Each has a column `video` and one column per "
        "class.",
        group=ENSEMBLE,
        metavar="FILE",
    )
    coeff: tuple[str, ...] = option(
        (),
        "The ensemble weights: one for each model, followed by one for each --scores file. By default they are equal.",
        group=ENSEMBLE,
        metavar="WEIGHT",
    )
    stride: int = option(
        1, "Run the model on every Nth frame, and interpolate the maps in between.", group=SALIENCY_MODELS, ge=1
    )
    out: str | None = option(
        None,
        "A directory for the result tables and plots. They are also logged to the model's MLflow run.",
        group=OUTPUT,
        metavar="DIRECTORY",
    )
    json: bool = option(False, "Print all results as JSON.", group=OUTPUT)
    precision: Precision = option(
        "auto", "The compute precision. auto selects the fastest that the hardware supports.", group=RESOURCES
    )
    num_workers: int | None = option(
        None,
        "Number of workers that the videos are partitioned among.",
        group=RESOURCES,
        ge=1,
        default_hint="one per GPU, or one with all CPUs",
    )

    def validate(self) -> None:
        super().validate()
        require(self.models, "No model was given. Usage: kinoray evaluate MODEL --data DATASET.")

    def get_ensemble_weights(self) -> list[float]:
        """Return the weights of `models` and then of `scores`, or raise `UserError` if `coeff` is invalid."""
        member_count = len(self.models) + len(self.scores)
        if not self.coeff:
            return [1.0] * member_count
        coeff_text = " ".join(self.coeff)
        try:
            # The published TSM code separates the weights with commas.
            weights = [float(text) for argument in self.coeff for text in argument.split(",")]
        except ValueError as error:
            raise UserError(f"--coeff takes numbers, not {coeff_text}.") from error
        require(
            len(weights) == member_count,
            f"--coeff takes {pluralize(member_count, 'weight')}, one for each model and --scores file, "
            f"not {coeff_text}.",
        )
        require(
            min(weights) >= 0 and 0 < sum(weights) < math.inf,
            f"--coeff takes finite, non-negative weights that are not all zero, not {coeff_text}.",
        )
        return weights


@dataclass(frozen=True, kw_only=True)
class ScoreConfig(CommandConfig):
    """Score saliency maps from any tool with the metrics of the DHF1K benchmark."""

    predictions: str = option(
        REQUIRED, "A directory with a subdirectory for each video, which has an image for each frame.", positional=True
    )
    truth: str = option(
        REQUIRED,
        "The ground truth: a directory with <video>/maps and <video>/fixation, a directory with maps only, or a "
        "dataset.",
        positional=True,
    )
    split: Literal["train", "val", "test"] | None = option(
        None, "If the ground truth is a dataset, match only the videos in this split."
    )
    seed: int = option(0, "Seed for choosing the frames that the shuffled AUC takes its negatives from.", ge=0)
    out: str | None = option(None, "A directory for videos.csv, which has each video's metrics.", metavar="DIRECTORY")
    json: bool = option(False, "Print all results as JSON.")
