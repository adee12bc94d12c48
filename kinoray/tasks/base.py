"""The interface between the trainer and a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kinoray.config.train import TrainConfig
from kinoray.data.dataset import Dataset
from kinoray.data.input_spec import InputArrays, InputSpec
from kinoray.data.sampling import Indices, SampleSpec
from kinoray.device import WorkerContext
from kinoray.tasks.holdout import Holdout, TrainingVideos, add_training_videos, select_holdout

TaskName = Literal["classification", "saliency"]


@dataclass(frozen=True)
class ValidationResult:
    """The result of one validation pass."""

    metrics: dict[str, float]
    sort_key: list[float]  # the result with the greater key is the better one
    summary: dict[str, Any] = field(default_factory=dict)  # a few JSON values, such as intervals, for `TrainSummary`
    details: dict[str, Any] = field(default_factory=dict)  # JSON values, saved for the best epoch
    preview_png: bytes | None = None  # example predictions, saved for every validated epoch


class Task(ABC):
    """What a model is trained for: its samples and targets, its loss, and its validation metrics."""

    name: ClassVar[TaskName]
    output_name: ClassVar[str]  # of the model's output in an ONNX file

    train_indices: Indices  # the dataset indices of the training videos
    val_indices: Indices  # those of the videos that validation scores
    val_holdout: Holdout
    best_metric: str = "loss"  # the validation metric that selects the best model
    sampling_weights: NDArray | None = None  # one for each training video; None samples each once per epoch

    def __init__(
        self,
        dataset: Dataset,
        input_spec: InputSpec,
        config: TrainConfig,
        training_videos: TrainingVideos | None = None,
    ) -> None:
        """Subclasses check their arguments, and then call `set_videos`.

        Args:
            dataset: The training dataset.
            input_spec: What the model reads.
            config: The training options.
            training_videos: What the model was trained on before this task, which is empty for a new model. With
                None, no video is excluded from validation.

        Raises:
            UserError: If `dataset` has no suitable labels, or lacks what `input_spec` reads.
        """
        self.dataset = dataset
        self.input_spec = input_spec
        self.training_videos = training_videos

    def set_videos(self, train_indices: Indices, val_indices: Indices, fold: int) -> None:
        """Train on `train_indices`, and validate on those of `val_indices` that are not among `training_videos`.

        This adds `train_indices` to `training_videos`. Both arrays hold dataset indices of the splits of `fold`.

        Raises:
            UserError: If every one of `val_indices` is a training video.
        """
        if self.training_videos is not None:
            self.training_videos = add_training_videos(self.training_videos, self.dataset, train_indices)
        self.val_holdout = select_holdout(self.dataset, "val", fold, val_indices, [self.training_videos])
        self.train_indices = train_indices
        self.val_indices = self.val_holdout.video_indices

    @abstractmethod
    def load_sample(self, sample: SampleSpec, out: InputArrays) -> NDArray[np.float32]:
        """Write one training sample into `out`, whose arrays have the spec's `input_shapes`, and return its target."""

    @abstractmethod
    def compute_loss(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return "loss" and any other training metrics, each with one value per sample."""

    @abstractmethod
    def validate(self, model: Any, worker: WorkerContext, heartbeat: Callable[[], None]) -> ValidationResult | None:
        """Evaluate `model` on the validation videos. Every worker calls this, and gets the same result.

        Args:
            model: A model of this task, in eval mode.
            worker: This worker, which evaluates its partition of the videos.
            heartbeat: Called regularly, so that a long validation does not exceed the step timeout.

        Returns:
            The result, or None if there are no validation videos.
        """

    def plot_validation(self, results: Mapping[str, Any]) -> dict[str, bytes]:
        """Return PNG files by name, given the best epoch's `results`: its "epoch", metrics and details."""
        return {}
