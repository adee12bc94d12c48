"""The model interface. Code outside a family's directory uses a model only through these classes.

A family subclasses `Classifier` or `SaliencyModel`, and implements `__init__`, `from_train_config` and `forward`.
A classifier also implements `get_head_layers`. Every other method has a default.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import batched, chain
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from kinoray.config.train import ClassifierTrainConfig, TrainConfig
from kinoray.data.clip_spec import ClipSpec
from kinoray.data.dataset import Dataset
from kinoray.data.input_spec import ClassifierInputSpec, InputArrays, InputSpec, TestProtocol
from kinoray.data.loader import PIXELS_PER_FORWARD, load_batches
from kinoray.data.transforms import VideoReader
from kinoray.data.window_spec import WindowSpec
from kinoray.device import WorkerContext
from kinoray.errors import UserError, require
from kinoray.models.family import ModelFamily
from kinoray.models.parameter_groups import ParameterGroup, group_parameters
from kinoray.storage import StoragePath
from kinoray.tasks.base import Task
from kinoray.tasks.classification import ClassificationTask
from kinoray.tasks.holdout import TrainingVideos
from kinoray.tasks.saliency import SaliencyTask, WindowPredictor
from kinoray.video.frame_config import FrameConfig

# Opens a model directory, a run directory or an MLflow URI. It is passed in, so that models do not import MLflow.
ModelLoader = Callable[[str], "VideoModel"]


@dataclass(frozen=True, kw_only=True)
class ExportSpec:
    """What `kinoray export` traces, and then verifies with ONNX Runtime.

    Attributes:
        module: Called with the inputs as positional arguments. It returns a tensor, or a tuple of them.
        dynamic_axes: For each input, in order and by name, the names of the axes whose size may vary.
        output_names: The names of the outputs, in order.
        create_example_inputs: Takes a batch size, and returns one tensor for each input.
    """

    module: nn.Module
    dynamic_axes: dict[str, dict[int, str]]
    output_names: list[str]
    create_example_inputs: Callable[[int], list[Tensor]]

    @property
    def input_names(self) -> list[str]:
        """The names of the inputs, in order."""
        return list(self.dynamic_axes)


def create_example_clips(batch_size: int, frame_count: int, height: int, width: int, channels: int) -> Tensor:
    """Return seeded uint8 clips (batch_size, frame_count, height, width, channels).

    The frames are smooth and differ from each other. White noise would give them all nearly the same features.
    """
    generator = torch.Generator().manual_seed(batch_size)
    coarse = torch.rand(batch_size * frame_count, channels, 4, 4, generator=generator)
    frames = F.interpolate(coarse, (height, width), mode="bilinear")
    frames = 224 * frames + 31 * torch.rand(frames.shape, generator=generator)
    return frames.movedim(1, -1).unflatten(0, (batch_size, frame_count)).to(torch.uint8).contiguous()


@dataclass(frozen=True)
class ModelMetadata:
    """What a model records about its training data. A saliency model has no labels and no `flip_pairs`."""

    frame_config: FrameConfig = field(default_factory=FrameConfig)  # prediction decodes videos the same way
    classes: list[str] = field(default_factory=list)
    multi_label: bool = False
    flip_pairs: Sequence[str] = ()
    fold: int = 1  # the validation videos of other folds are among its training videos
    training_videos: TrainingVideos | None = None  # set by `TrainJob`; None if imported, or trained by kinoray 0.2.0


@dataclass(frozen=True)
class Stage:
    """One model to train. Most families have a single stage, without a name."""

    name: str | None
    config: TrainConfig  # with epochs=0, the model is only validated
    model: VideoModel
    directory: StoragePath


@dataclass(frozen=True)
class ImportedModel:
    """A model converted from a published checkpoint."""

    model: VideoModel
    inferred_options: dict[str, tuple[Any, str]]  # by option: its value, and a source such as "the weights"


class VideoModel(nn.Module, ABC):
    """A network, and all that is needed to get from a video to its prediction.

    `forward` takes the uint8 tensors (batch, time, height, width, channels) that the input spec names, by keyword or
    in order, and normalizes them itself. A model directory is loaded as `cls(config, input_spec, metadata)`.

    Attributes:
        family: The `FAMILY` in the family's config.py.
        config_class: The dataclass of `config`, which describes the architecture with JSON values.
        input_spec_class: The dataclass of the stored input spec. None if `__init__` derives the spec from `config`,
            in which case loading passes `input_spec=None`.
        task: What the model is trained for.
    """

    family: ClassVar[ModelFamily]
    config_class: ClassVar[type]
    input_spec_class: ClassVar[type | None] = None
    task: type[Task]

    def __init__(self, config: Any, input_spec: InputSpec, metadata: ModelMetadata | None = None) -> None:
        super().__init__()
        self.config = config
        self.metadata = metadata or ModelMetadata()
        self._input_spec = input_spec
        self._frozen_modules: list[nn.Module] = []

    @classmethod
    @abstractmethod
    def from_train_config(cls, config: Any, dataset: Dataset, open_model: ModelLoader) -> Self:
        """Return the model that training starts from, with pretrained weights loaded and frozen parts frozen.

        Args:
            config: The family's training config. torch is already seeded with its seed.
            dataset: The training dataset.
            open_model: Opens the models that `config` names, such as one to fine-tune.
        """

    @classmethod
    def create_stages(
        cls, config: Any, dataset: Dataset, directory: StoragePath, open_model: ModelLoader
    ) -> Iterable[Stage]:
        """Return the stages of the run in `directory`. The other arguments are those of `from_train_config`.

        Each stage is trained before the next is requested, so an iterator can build on earlier results. The last
        stage is in `directory` itself, and any other in `directory / name`. Raise `UserError` here, before
        returning, for anything that would stop a later stage.
        """
        torch.manual_seed(config.seed)
        return [Stage(None, config, cls.from_train_config(config, dataset, open_model), directory)]

    @classmethod
    def check_train_config(cls, config: Any, open_model: ModelLoader) -> None:
        """Raise `UserError` if no model can be built from `config`. `--dry-run` calls this; it downloads nothing."""

    @classmethod
    def get_inherited_options(cls, config: Any, open_model: ModelLoader) -> dict[str, Any]:
        """Return the option values that `config.source_model` determines, such as its backbone."""
        return {}

    @classmethod
    def from_published_checkpoint(
        cls, path: Path, state_dict: Mapping[str, Tensor], options: Any, class_names: list[str] | None
    ) -> ImportedModel | None:
        """Convert a checkpoint of the method's published code, or return None if it is not this family's.

        Args:
            path: The checkpoint file, whose name may record options.
            state_dict: Its weights.
            options: The options of `kinoray import`.
            class_names: The content of `--classes`, if given.
        """
        return None

    def get_input_spec(self) -> InputSpec:
        """Return how videos are sampled and cropped for this model."""
        return self._input_spec

    def get_parameter_groups(self, config: Any) -> list[ParameterGroup]:
        """Return the optimizer's parameter groups for a training `config`. By default all share one learning rate."""
        return group_parameters(self, config.weight_decay)

    def get_export_spec(self, whole_clips: bool = False) -> ExportSpec:
        """Return the ONNX graph's description. By default it takes the training inputs, at any batch size.

        A streaming model exports its per-frame step instead, unless `whole_clips` is set.
        """
        shapes = self.get_input_spec().input_shapes
        return ExportSpec(
            module=self,
            dynamic_axes={name: {0: "batch"} for name in shapes},
            output_names=[self.task.output_name],
            create_example_inputs=lambda size: [create_example_clips(size, *shape) for shape in shapes.values()],
        )

    @property
    def supports_streaming(self) -> bool:
        """Whether the model runs frame by frame, through `Classifier.step`."""
        return False

    def optimize_for_inference(self) -> Self:
        """Return a model with the same outputs that may be faster, and may no longer be trainable."""
        return self

    def freeze(self, module: nn.Module) -> None:
        """Stop training `module`, and keep it in eval mode: no dropout, and fixed BatchNorm statistics."""
        self._frozen_modules.append(module.requires_grad_(False).eval())

    def train(self, mode: bool = True) -> Self:
        """Set training mode, except in the modules that were passed to `freeze`."""
        super().train(mode)
        for module in self._frozen_modules:
            module.eval()
        return self


class Classifier(VideoModel):
    """A model whose `forward` returns logits (batch, classes).

    In training mode it may return (batch, heads, classes), and each head then has its own loss.
    """

    input_spec_class: ClassVar[type | None] = ClipSpec
    task: type[Task] = ClassificationTask

    @staticmethod
    def create_metadata(
        config: ClassifierTrainConfig, dataset: Dataset, input_spec: ClassifierInputSpec
    ) -> ModelMetadata:
        """Return the metadata of a model trained on `dataset`, or raise `UserError` if it cannot be trained on."""
        task = ClassificationTask(dataset, input_spec, config)
        manifest = dataset.manifest
        return ModelMetadata(manifest.frame_config, manifest.classes, task.multi_label, config.flip_pairs, config.fold)

    def get_input_spec(self) -> ClassifierInputSpec:
        return cast(ClassifierInputSpec, self._input_spec)

    def set_test_protocol(self, protocol: TestProtocol) -> None:
        """Follow `protocol` in later predictions, or raise `UserError` if this model cannot."""
        self._input_spec = self.get_input_spec().apply_test_protocol(protocol)

    @torch.inference_mode()
    def predict_logits(self, videos: Iterable[VideoReader], worker: WorkerContext) -> Iterator[NDArray[np.float32]]:
        """Yield the logits (classes,) of each video, averaged over its test views.

        Validation, `evaluate` and `predict` all call this. The model must be on `worker.device`, in eval mode. The
        default batches several videos, so it needs test views of one shape for all videos.
        """
        spec = self.get_input_spec()
        remaining = iter(videos)
        first = next(remaining, None)
        if first is None:
            return
        view_count = len(spec.get_test_views(first))
        view_shapes = spec.get_test_shapes(first)
        pixels_per_view = sum(time * height * width for time, height, width, _ in view_shapes.values())
        views_per_forward = max(1, PIXELS_PER_FORWARD[worker.device.type] // pixels_per_view)
        video_batches = batched(chain([first], remaining), max(1, views_per_forward // view_count))
        video_shapes = {name: (view_count, *shape) for name, shape in view_shapes.items()}

        def load_views(video: VideoReader, out: InputArrays) -> None:
            spec.render_views(video, spec.get_test_views(video), out)

        for batch in load_batches(video_batches, load_views, video_shapes, worker.device, worker.loader_threads):
            splits = [tensor.flatten(0, 1).split(views_per_forward) for tensor in batch.inputs.values()]
            with worker.autocast():
                logits = torch.cat([self(*inputs) for inputs in zip(*splits, strict=True)])
            yield from logits.unflatten(0, (-1, view_count)).mean(1).cpu().numpy()

    @abstractmethod
    def get_head_layers(self) -> list[nn.Module]:
        """Return the layers that compute the logits. Their inputs are the model's embeddings."""

    def get_grad_cam_layers(self) -> list[nn.Module]:
        """Return the layers for Grad-CAM, whose outputs are (batch × time, channels, height, width)."""
        raise UserError(f"--explain does not support {self.family.name} models.")

    def step(self, frames: Tensor, state: Sequence[Tensor] | None = None) -> tuple[Tensor, list[Tensor]]:
        """Run one frame of each stream, if `supports_streaming`. Such a model has a `ClipSpec`.

        Args:
            frames: uint8 (batch, height, width, channels).
            state: What the previous call returned, or None at the start of the streams.

        Returns:
            The logits of these frames, and the next state.
        """
        raise ValueError(f"a {self.family.name} model does not run frame by frame")


class SaliencyModel(VideoModel):
    """A model whose `forward` maps a window of frames to the last frame's saliency map (batch, height, width)."""

    task: type[Task] = SaliencyTask

    def get_input_spec(self) -> WindowSpec:
        return cast(WindowSpec, self._input_spec)

    def create_window_predictor(self) -> WindowPredictor:
        """Return a predictor for the consecutive windows of one video. The default shares no work between them."""
        return _IndependentWindows(self)


@dataclass(frozen=True)
class _IndependentWindows:
    model: SaliencyModel

    def prepare_frame(self, frame: Tensor) -> Tensor:
        return frame

    def predict_window(self, window: list[Tensor]) -> Tensor:
        return self.model(torch.stack(window)[None])[0]


def require_classifier(model: VideoModel, name: str) -> Classifier:
    """Return `model` as a classifier, or raise a `UserError` that refers to it as `name`."""
    require(model.task.name == "classification", f"{name} is a {model.task.name} model, but a classifier is required.")
    return cast(Classifier, model)


def require_saliency_model(model: VideoModel, name: str) -> SaliencyModel:
    """Return `model` as a saliency model, or raise a `UserError` that refers to it as `name`."""
    require(model.task.name == "saliency", f"{name} is a {model.task.name} model, but a saliency model is required.")
    return cast(SaliencyModel, model)
