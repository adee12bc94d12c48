"""Two-stream fusion (Feichtenhofer, Pinz and Zisserman, 2016): an RGB tower, a flow tower, and their fusion."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Self, cast

import numpy as np
import timm
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from kinoray.data.chunk_spec import CHANNEL_COUNTS, ChunkSpec
from kinoray.data.dataset import Dataset
from kinoray.data.transforms import VideoReader, get_test_short_side
from kinoray.device import WorkerContext
from kinoray.errors import require
from kinoray.models.base import (
    Classifier,
    ExportSpec,
    ModelLoader,
    ModelMetadata,
    Stage,
    VideoModel,
    create_example_clips,
)
from kinoray.models.constants import FLOW_MEAN, FLOW_STD
from kinoray.models.layers import Normalize, get_batch_norms
from kinoray.models.parameter_groups import LearningRateOverride, ParameterGroup, group_parameters
from kinoray.models.two_stream import convert, streams
from kinoray.models.two_stream.config import (
    CONV_LAYERS,
    FAMILY,
    STREAM_INPUTS,
    STREAM_NAMES,
    TOWER_LAYERS,
    StreamName,
    TwoStreamConfig,
    TwoStreamTrainConfig,
)
from kinoray.models.two_stream.fusion import apply_per_frame, fuse_towers
from kinoray.models.two_stream.prediction import predict_video_logits
from kinoray.models.two_stream.towers import create_tower, get_layer_names_through
from kinoray.models.weights import read_image_weights, resolve_imagenet_name
from kinoray.storage import StoragePath
from kinoray.tasks.classification import ClassificationTask

# By optimizer. The SVM's features have norm 1, whereas those of a tower have a norm in the tens.
SVM_LR_SCALES = {"sgd": 200, "adamw": 5}


class SVMClassificationTask(ClassificationTask):
    """Trains a one-vs-rest linear SVM for each class, with the squared hinge loss."""

    def compute_head_loss(self, logits: Tensor, targets: Tensor, label_smoothing: float) -> Tensor:
        return (1 - (2 * targets - 1) * logits).relu().square().sum(1)


class TwoStream(Classifier):
    """Maps uint8 `rgb` `(batch, time, height, width, 3)` and `flow` `(…, 20)` to logits `(batch, classes)`.

    A single stream takes only its input. Frames may be larger than the training crop, and time may have any length.
    """

    family = FAMILY
    config_class = TwoStreamConfig
    input_spec_class = ChunkSpec
    config: TwoStreamConfig

    def __init__(
        self, config: TwoStreamConfig, input_spec: ChunkSpec | None = None, metadata: ModelMetadata | None = None
    ) -> None:
        archs = {STREAM_INPUTS[stream_name]: arch for stream_name, arch in config.tower_archs.items()}
        if input_spec is None:
            short_side = get_test_short_side(config.crop_size)
            input_spec = ChunkSpec(list(archs), crop_size=config.crop_size, short_side=short_side)
        super().__init__(config, input_spec, metadata)
        if config.fusion == "bilinear":
            self.task = SVMClassificationTask

        self.towers = nn.ModuleDict()
        for stream, arch in archs.items():
            self.towers[stream] = create_tower(
                arch,
                in_channels=CHANNEL_COUNTS[stream],
                num_classes=config.num_classes,
                crop_size=config.crop_size,
                dropout=config.dropout,
            )
        self.normalize = nn.ModuleDict(
            {"rgb": Normalize(config.mean, config.std), "flow": Normalize(FLOW_MEAN, FLOW_STD)}
        )
        self.fusers = (
            fuse_towers(self.towers["rgb"], self.towers["flow"], config) if config.fuse_at else nn.ModuleDict()
        )
        # The outputs of these layers depend on a single frame of a single stream.
        self._per_frame_layers = get_layer_names_through(min([*config.fuse_at, "relu5"], key=TOWER_LAYERS.index))

        self.towers.to(memory_format=torch.channels_last)
        for layer in self.fusers.modules():
            if isinstance(layer, nn.Conv3d):
                layer.to(memory_format=torch.channels_last_3d)

    # Inference

    def forward(self, *inputs: Tensor, **named_inputs: Tensor) -> Tensor:
        """Take one input per tower, in order or by name. In training mode, return `(batch, heads, classes)`."""
        features = {
            stream: self.extract_features(stream, clips.flatten(0, 1)).unflatten(0, clips.shape[:2])
            for stream, clips in self._bind_inputs(inputs, named_inputs).items()
        }
        logits = self.compute_head_logits(features)
        return logits if self.training else self.combine_head_logits(logits)

    def extract_features(self, stream: str, frames: Tensor) -> Tensor:
        """Return the feature maps of uint8 `frames` `(frames, height, width, channels)` in the tower of `stream`.

        The tower runs up to the first fusion or relu5, whichever comes first.
        """
        features = self.normalize[stream](frames).permute(0, 3, 1, 2)
        for layer_name in self._per_frame_layers:
            features = self.towers[stream].get_submodule(layer_name)(features)
        return features

    def compute_head_logits(self, features: Mapping[str, Tensor]) -> Tensor:
        """Return logits `(batch, heads, classes)` for each stream's `features` `(batch, time, channels, h, w)`."""
        features = self._fuse(self._per_frame_layers[-1], features)
        for layer_name in TOWER_LAYERS[len(self._per_frame_layers) :]:
            outputs = {stream: self._apply_layer(stream, layer_name, maps) for stream, maps in features.items()}
            features = self._fuse(layer_name, outputs)
        return torch.stack([logits.mean((1, 3, 4)) for logits in features.values()], 1)

    def combine_head_logits(self, logits: Tensor) -> Tensor:
        """Return the mean of `logits` over the heads, or for "average" fusion the logits of the mean prediction."""
        if self.config.fusion != "average" or len(self.towers) == 1:
            return logits.mean(1)
        if self.config.multi_label:
            return F.logsigmoid(logits).logsumexp(1) - F.logsigmoid(-logits).logsumexp(1)
        return logits.log_softmax(2).logsumexp(1) - math.log(2)

    def get_input_spec(self) -> ChunkSpec:
        return cast(ChunkSpec, super().get_input_spec())

    def predict_logits(self, videos: Iterable[VideoReader], worker: WorkerContext) -> Iterator[NDArray[np.float32]]:
        return predict_video_logits(self, self.get_input_spec(), videos, worker)

    def get_head_layers(self) -> list[nn.Module]:
        return [tower.get_submodule("fc8") for tower in self.towers.values() if hasattr(tower, "fc8")]

    def get_grad_cam_layers(self) -> list[nn.Module]:
        """Return each tower's last convolutional stage up to the first fusion. Later stages mix the two streams."""
        layer_name = [name for name in self._per_frame_layers if name in CONV_LAYERS][-1]
        return [tower.get_submodule(layer_name) for tower in self.towers.values()]

    def get_export_spec(self, whole_clips: bool = False) -> ExportSpec:
        """Describe a graph that takes whole frames of any size."""
        spec = self.get_input_spec()

        def create_example_inputs(batch_size: int) -> list[Tensor]:
            # The frame size varies with the batch size, so that verification covers all dynamic axes.
            height = spec.short_side + (32 if batch_size == 3 else 0)
            width = spec.short_side * 4 // 3 + (32 if batch_size == 1 else 0)
            return [
                create_example_clips(batch_size, spec.num_chunks, height, width, CHANNEL_COUNTS[stream])
                for stream in spec.streams
            ]

        return ExportSpec(
            module=self,
            dynamic_axes={stream: {0: "batch", 2: "height", 3: "width"} for stream in spec.streams},
            output_names=[self.task.output_name],
            create_example_inputs=create_example_inputs,
        )

    def _bind_inputs(self, inputs: tuple[Tensor, ...], named_inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the arguments of `forward` by stream, in the order of the towers."""
        bound = {**dict(zip(self.towers, inputs, strict=False)), **named_inputs}
        tensors = [*inputs, *named_inputs.values()]
        if (
            len(tensors) != len(self.towers)
            or set(bound) != set(self.towers)
            or any(tensor.dtype != torch.uint8 or tensor.ndim != 5 for tensor in tensors)
            or any(tensor.shape[-1] != CHANNEL_COUNTS[stream] for stream, tensor in bound.items())
            or tensors[0].shape[:2] != tensors[-1].shape[:2]
        ):
            expected = " and ".join(
                f"{stream} (batch, time, height, width, {CHANNEL_COUNTS[stream]})" for stream in self.towers
            )
            actual = " and ".join(f"{tensor.dtype} {tuple(tensor.shape)}" for tensor in tensors)
            raise ValueError(f"expected uint8 {expected}, not {actual or 'no input'}")
        return {stream: bound[stream] for stream in self.towers}

    def _apply_layer(self, stream: str, layer_name: str, features: Tensor) -> Tensor:
        if layer_name == "pool5" and self.config.over_time != "2d-pool":
            is_bilinear = self.config.fusion == "bilinear"
            features = features.sum(1, keepdim=True) if is_bilinear else features.amax(1, keepdim=True)
        layer = getattr(self.towers[stream], layer_name, None)
        if layer is None:
            return features
        if layer_name != "fc8":
            return apply_per_frame(layer, features)
        with torch.autocast(features.device.type, enabled=False):  # bfloat16 logits would often be tied
            return apply_per_frame(layer, features.to(next(layer.parameters()).dtype))

    def _fuse(self, layer_name: str, features: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Apply the fusion layer after `layer_name`, if there is one. Its output continues in the spatial tower."""
        if layer_name not in self.fusers:
            return features
        fused = self.fusers[layer_name](features["rgb"], features["flow"])
        if layer_name == self.config.last_temporal_layer:
            return {"rgb": fused}
        return {"rgb": fused, "flow": features["flow"]}

    # Training

    @classmethod
    def from_train_config(cls, config: TwoStreamTrainConfig, dataset: Dataset, open_model: ModelLoader) -> Self:
        """Return the stream that `config.only` names, or else the spatial stream. `create_stages` adds the others."""
        metadata = cls.create_metadata(config, dataset, streams.create_input_spec(config, config.stream_names))
        cls.check_train_config(config, open_model)
        return cls._create_stream(config, config.stream_names[0], metadata, open_model)

    @classmethod
    def create_stages(
        cls, config: TwoStreamTrainConfig, dataset: Dataset, directory: StoragePath, open_model: ModelLoader
    ) -> Iterable[Stage]:
        """Return the stages "spatial", "temporal" and "fusion", without those that `config` skips."""
        if config.only:
            return [Stage(config.only, config, cls.from_train_config(config, dataset, open_model), directory)]

        metadata = cls.create_metadata(config, dataset, streams.create_input_spec(config, STREAM_NAMES))
        cls.check_train_config(config, open_model)
        # Both streams are opened or built now, so that an invalid option fails before any stage trains.
        trained_streams: dict[StreamName, VideoModel] = {}
        untrained_streams: dict[StreamName, VideoModel] = {}
        for name in STREAM_NAMES:
            if location := config.get_trained_stream(name):
                trained_streams[name] = streams.open_trained_stream(location, name, config, dataset, open_model)
            else:
                untrained_streams[name] = cls._create_stream(config, name, metadata, open_model)

        def iterate_stages() -> Iterator[Stage]:
            stage_names = list(untrained_streams)
            for name in stage_names:
                yield Stage(name, config, untrained_streams.pop(name), directory / name)
            for name in stage_names:
                location = (directory / name).uri
                trained_streams[name] = streams.open_trained_stream(location, name, config, dataset, open_model)
            model = cls._create_fusion(config, trained_streams["spatial"], trained_streams["temporal"], metadata)
            fusion_config = config.create_fusion_stage_config()
            if not any(parameter.requires_grad for parameter in model.parameters()):
                fusion_config = replace(fusion_config, epochs=0)
            yield Stage("fusion", fusion_config, model, directory)

        return iterate_stages()

    @classmethod
    def check_train_config(cls, config: TwoStreamTrainConfig, open_model: ModelLoader) -> None:
        """Build the model of the last stage on the meta device, which allocates no weights."""
        archs = {name: streams.resolve_tower_arch(config, name, open_model) for name in config.stream_names}
        if config.only:
            model_config = config.create_stream_model_config(config.only, num_classes=2)
        else:
            model_config = config.create_fused_model_config(archs["spatial"], archs["temporal"], num_classes=2)
        with torch.device("meta"):
            cls(model_config)
        clip_count = config.batch_size // ((config.num_workers or 1) * config.accumulate)
        require(
            config.crop_size > 32 or clip_count * config.stream_chunks > 1,
            f"At --crop-size {config.crop_size}, a micro-batch of one frame gives BatchNorm a single value per "
            "channel. Raise --batch-size or --crop-size.",
        )

    def get_parameter_groups(self, config: TwoStreamTrainConfig) -> list[ParameterGroup]:
        lr_overrides = {}
        if self.config.fusion == "bilinear":
            lr_overrides["towers.rgb.fc8"] = LearningRateOverride(SVM_LR_SCALES[config.optimizer])
        return group_parameters(self, config.weight_decay, lr_overrides)

    def freeze_below_fusion(self) -> None:
        """Freeze the weights and BatchNorm statistics of both towers up to the first fusion, or entirely if none."""
        frozen_names = get_layer_names_through(self.config.fuse_at[0] if self.config.fuse_at else "fc8")
        for tower in self.towers.values():
            for name, layer in tower.named_children():
                if name in frozen_names:
                    layer.requires_grad_(False)
                    # The dropout of a frozen fc6 or fc7 stays active, because it regularizes the layers above.
                    for norm in get_batch_norms(layer).values():
                        self.freeze(norm)

    @classmethod
    def _create_stream(
        cls, config: TwoStreamTrainConfig, stream_name: StreamName, metadata: ModelMetadata, open_model: ModelLoader
    ) -> Self:
        torch.manual_seed(config.seed)
        model_config = config.create_stream_model_config(stream_name, len(metadata.classes))
        input_spec = streams.create_stream_input_spec(config, stream_name)
        source = streams.open_source_stream(config, stream_name, open_model)
        if source is None:
            return cls.from_image_weights(model_config, config.get_tower_weights(stream_name), input_spec, metadata)

        model = cls(replace(model_config, mean=source.config.mean, std=source.config.std), input_spec, metadata)
        state_dict = source.state_dict()
        if source.metadata.classes != metadata.classes:
            state_dict = convert.remove_head(state_dict)
        model.load_state_dict(model.state_dict() | state_dict)
        return model

    @classmethod
    def _create_fusion(
        cls, config: TwoStreamTrainConfig, spatial: VideoModel, temporal: VideoModel, metadata: ModelMetadata
    ) -> Self:
        torch.manual_seed(config.seed)
        model_config = config.create_fused_model_config(
            spatial.config.spatial, temporal.config.temporal, len(metadata.classes)
        )
        model_config = replace(model_config, multi_label=metadata.multi_label)
        model = cls.from_streams(
            model_config, spatial, temporal, streams.create_input_spec(config, STREAM_NAMES), metadata
        )
        if not config.train_towers:
            model.freeze_below_fusion()
        return model

    # Pretrained weights

    @classmethod
    def from_image_weights(
        cls,
        config: TwoStreamConfig,
        weights: str,
        input_spec: ChunkSpec | None = None,
        metadata: ModelMetadata | None = None,
    ) -> Self:
        """Return a single stream with a new head. The other arguments are those of the constructor.

        `weights` is "imagenet", "none", or a file that has the layers of the tower in order.
        """
        (arch,) = config.tower_archs.values()
        pretrained_config = timm.models.get_pretrained_cfg(resolve_imagenet_name(arch)) if arch != "vggm" else None
        if pretrained_config:
            config = replace(config, mean=pretrained_config.mean, std=pretrained_config.std)
        model = cls(config, input_spec, metadata)
        if weights != "none":
            image_weights = read_image_weights(weights, arch)
            source = f"--weights {weights}"
            model.load_state_dict(convert.convert_image_weights(image_weights, arch, model.state_dict(), source))
        return model

    @classmethod
    def from_streams(
        cls,
        config: TwoStreamConfig,
        spatial: VideoModel,
        temporal: VideoModel,
        input_spec: ChunkSpec | None = None,
        metadata: ModelMetadata | None = None,
    ) -> Self:
        """Return a fused model whose towers have the weights of the trained `spatial` and `temporal` streams."""
        model = cls(replace(config, mean=spatial.config.mean, std=spatial.config.std), input_spec, metadata)
        model.load_state_dict(
            convert.merge_stream_weights(spatial.state_dict(), temporal.state_dict(), model.state_dict(), config)
        )
        return model
