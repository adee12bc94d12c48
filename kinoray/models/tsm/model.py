"""The Temporal Shift Module classifier (Lin, Gan and Han, 2019): an image backbone that runs on every frame."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, cast

import timm
import torch
from timm.models import ResNet
from torch import Tensor, nn

from kinoray.console import print_info, print_warning
from kinoray.data.clip_spec import CHANNEL_COUNTS, ClipSpec
from kinoray.data.dataset import Dataset
from kinoray.data.input_spec import TestProtocol
from kinoray.data.schema import MAX_SEGMENTS
from kinoray.errors import UserError, format_option_name, require
from kinoray.models.base import Classifier, ExportSpec, ImportedModel, ModelLoader, ModelMetadata, create_example_clips
from kinoray.models.constants import FLOW_MEAN, FLOW_STD
from kinoray.models.importing import ImportConfig
from kinoray.models.layers import Normalize, get_batch_norms
from kinoray.models.parameter_groups import LearningRateOverride, ParameterGroup, group_parameters
from kinoray.models.tsm import convert
from kinoray.models.tsm.backbone import (
    apply_pretrained_config,
    check_backbone_name,
    get_classifier_names,
    get_early_layers,
    get_first_conv_name,
    insert_temporal_layers,
)
from kinoray.models.tsm.config import FAMILY, TSMConfig, TSMTrainConfig
from kinoray.models.tsm.layers import TemporalShift
from kinoray.models.weights import (
    StateDict,
    adapt_input_channels,
    load_state_dict_strict,
    read_image_weights,
    read_state_dict,
)
from kinoray.video.frame_config import FrameConfig

# The learning-rate multipliers of the published code.
BIAS_LR_SCALE = 2
FLOW_FIRST_CONV_LR_SCALE = 5

# Fine-tuning may change these options, although they change what the pretrained weights compute.
_TEMPORAL_OPTIONS = ("shift", "shift_div", "shift_place", "online", "temporal_pool")


class TSM(Classifier):
    """Maps uint8 clips `(batch, time, height, width, channels)` to logits `(batch, classes)`.

    Without an `input_spec`, clips are sampled sparsely and cropped to 224 pixels.
    """

    family = FAMILY
    config_class = TSMConfig
    config: TSMConfig
    backbone: Any  # a timm model

    def __init__(
        self, config: TSMConfig, input_spec: ClipSpec | None = None, metadata: ModelMetadata | None = None
    ) -> None:
        require(
            config.num_segments <= MAX_SEGMENTS,
            f"--num-segments must be at most {MAX_SEGMENTS}, not {config.num_segments}.",
        )
        check_backbone_name(config.arch)
        super().__init__(config, input_spec or ClipSpec(config.modality, num_segments=config.num_segments), metadata)

        self.backbone_channels = CHANNEL_COUNTS[config.modality]
        if config.modality == "RGBDiff":
            self.backbone_channels -= 3  # n frames have n − 1 differences
        self.backbone = timm.create_model(config.arch, num_classes=0, in_chans=self.backbone_channels)
        self.dropout = nn.Dropout(config.dropout)
        self.head = nn.Linear(cast(int, self.backbone.head_hidden_size), config.num_classes)
        nn.init.normal_(self.head.weight, std=0.001)
        nn.init.zeros_(self.head.bias)
        self.normalize = _create_normalization(config)
        insert_temporal_layers(self.backbone, config)
        self.to(memory_format=torch.channels_last)
        self._has_pretrained_head = False

    # Inference

    def forward(self, clips: Tensor) -> Tensor:
        num_segments = self.config.num_segments
        channels = CHANNEL_COUNTS[self.config.modality]
        if (
            clips.dtype != torch.uint8
            or clips.ndim != 5
            or (clips.shape[1], clips.shape[4]) != (num_segments, channels)
        ):
            raise ValueError(
                f"expected uint8 clips (batch, {num_segments}, height, width, {channels}), "
                f"not {clips.dtype} {tuple(clips.shape)}"
            )
        return self._compute_frame_logits(clips.flatten(0, 1)).unflatten(0, (clips.shape[0], -1)).mean(1)

    @property
    def supports_streaming(self) -> bool:
        return self.config.online

    def step(self, frames: Tensor, state: Sequence[Tensor] | None = None) -> tuple[Tensor, list[Tensor]]:
        """Run an online model on one frame of each stream. Only one thread may call this at a time.

        Args:
            frames: uint8 `(batch, height, width, channels)`.
            state: What the previous call returned, or None at the start of the streams.

        Returns:
            The logits of these frames, and the next state, which has one tensor for each shift. The mean of the
            logits over the frames of a clip equals the output of `forward`.
        """
        if not self.config.online:
            raise ValueError("only a model trained with --online runs frame by frame")
        shifts = self._get_shifts()
        try:
            for index, shift in enumerate(shifts):
                shift.is_streaming = True
                shift.cache = state[index] if state else None
            logits = self._compute_frame_logits(frames)
            return logits, [shift.cache for shift in shifts if shift.cache is not None]
        finally:
            for shift in shifts:
                shift.is_streaming = False
                shift.cache = None

    def set_test_protocol(self, protocol: TestProtocol) -> None:
        require(
            not (protocol.full_res and self.backbone.pretrained_cfg.get("fixed_input_size")),
            f"--full-res changes the input size, but the backbone {self.config.arch} accepts only one size.",
        )
        super().set_test_protocol(protocol)

    def get_head_layers(self) -> list[nn.Module]:
        return [self.head]

    def get_grad_cam_layers(self) -> list[nn.Module]:
        """Return the deepest layer whose output still has spatial dimensions."""
        stage_infos: Any = getattr(self.backbone, "feature_info", None)
        require(
            stage_infos and not hasattr(self.backbone, "patch_embed"),
            f"--explain needs a convolutional backbone, not {self.config.arch}.",
        )
        return [self.backbone.get_submodule(stage_infos[-1]["module"])]

    def get_export_spec(self, whole_clips: bool = False) -> ExportSpec:
        if whole_clips or not self.supports_streaming:
            return super().get_export_spec()
        _, *frame_shape = self.get_input_spec().input_shapes["clips"]

        def create_example_inputs(batch_size: int) -> list[Tensor]:
            previous_frames, frames = create_example_clips(batch_size, 2, *frame_shape).unbind(1)
            _, state = self.step(previous_frames)
            return [tensor.contiguous() for tensor in (frames, *state)]

        state_names = [f"state_{index}" for index in range(len(self._get_shifts()))]
        return ExportSpec(
            module=_StreamingStep(self).eval(),
            dynamic_axes={name: {0: "batch"} for name in ("frames", *state_names)},
            output_names=["logits", *(f"next_{name}" for name in state_names)],
            create_example_inputs=create_example_inputs,
        )

    def _compute_frame_logits(self, frames: Tensor) -> Tensor:
        pixels = self.normalize(frames)
        if self.config.modality == "RGBDiff":
            pixels = pixels[..., 3:] - pixels[..., :-3]
        features = self.backbone(pixels.permute(0, 3, 1, 2))  # a channels-last view, not a copy
        with torch.autocast(frames.device.type, enabled=False):  # bfloat16 logits would often be tied
            return self.head(self.dropout(features.to(pixels.dtype)))

    def _get_shifts(self) -> list[TemporalShift]:
        return [layer for layer in self.modules() if isinstance(layer, TemporalShift)]

    # Training

    @classmethod
    def from_train_config(cls, config: TSMTrainConfig, dataset: Dataset, open_model: ModelLoader) -> Self:
        input_spec = ClipSpec.from_crop_size(config.crop_size, config.modality, config.sampling, config.num_segments)
        metadata = cls.create_metadata(config, dataset, input_spec)
        cls.check_train_config(config, open_model)
        model_config = config.create_model_config(len(metadata.classes))

        torch.manual_seed(config.seed)  # the check above must not affect the initial weights
        if config.tune_from:
            source = cls._open_source_model(config.tune_from, config.shift_div, open_model)
            model_config = replace(
                model_config, arch=source.config.arch, mean=source.config.mean, std=source.config.std
            )
            model = cls(model_config, input_spec, metadata)
            model._load_source_weights(source, config.tune_from)
        else:
            model = cls(apply_pretrained_config(model_config), input_spec, metadata)
            if config.weights != "none":
                model._load_backbone_weights(config.arch, config.weights)
        model._freeze_pretrained_layers(config)
        return model

    @classmethod
    def check_train_config(cls, config: TSMTrainConfig, open_model: ModelLoader) -> None:
        """Run the smallest micro-batch through the backbone on the meta device, which computes only shapes."""
        clip_count = max(1, config.batch_size // ((config.num_workers or 1) * config.accumulate))
        frame_count = clip_count * config.num_segments

        def check_shift_input(shift: nn.Module, inputs: tuple[Tensor]) -> None:
            channels = inputs[0].shape[1]
            require(
                channels >= config.shift_div,
                f"--shift-div {config.shift_div} would shift none of the {channels} channels of a layer. "
                f"Use at most {channels}.",
            )

        with torch.device("meta"):
            model = cls(apply_pretrained_config(config.create_model_config(num_classes=2)))
            for shift in model._get_shifts():
                shift.register_forward_pre_hook(check_shift_input)
            try:
                model.backbone(torch.empty(frame_count, model.backbone_channels, config.crop_size, config.crop_size))
            except (RuntimeError, AssertionError, ValueError) as error:
                raise UserError(
                    f"--arch {config.arch} cannot take --crop-size {config.crop_size} "
                    f"with a micro-batch of {frame_count} frames: {error}"
                ) from error

    @classmethod
    def get_inherited_options(cls, config: TSMTrainConfig, open_model: ModelLoader) -> dict[str, Any]:
        if not config.tune_from:
            return {}
        source_config = cls._open_source_model(config.tune_from, config.shift_div, open_model).config
        inherited: dict[str, Any] = {}
        if config.arch.partition(".")[0] != source_config.arch:
            inherited["arch"] = source_config.arch
        if source_config.non_local:
            inherited["non_local"] = True
        return inherited

    def get_parameter_groups(self, config: TSMTrainConfig) -> list[ParameterGroup]:
        """Raise the learning rate of biases, of a new head and of the first convolution for flow, as published."""
        lr_overrides = {}
        if not self._has_pretrained_head:
            lr_overrides["head"] = LearningRateOverride(config.head_lr)
        if self.config.modality == "Flow":
            first_conv_name = f"backbone.{get_first_conv_name(self.backbone)}"
            lr_overrides[first_conv_name] = LearningRateOverride(FLOW_FIRST_CONV_LR_SCALE)
        return group_parameters(self, config.weight_decay, lr_overrides, BIAS_LR_SCALE)

    def _freeze_pretrained_layers(self, config: TSMTrainConfig) -> None:
        """Apply --batch-norm and --frozen-stages. Non-local blocks always train."""
        batch_norms = [norm for name, norm in get_batch_norms(self).items() if "non_local" not in name]
        frozen_batch_norms = {"train": [], "partial": batch_norms[1:], "frozen": batch_norms}[config.batch_norm]
        for norm in frozen_batch_norms:
            self.freeze(norm)

        if config.frozen_stages is None:
            return
        # Only weights that were trained on the same kind of input are worth keeping.
        if not (config.is_pretrained and config.modality == "RGB" and isinstance(self.backbone, ResNet)):
            print_info("All layers will train: --frozen-stages applies only to a pretrained ResNet with RGB input.")
            return
        for layer in get_early_layers(self.backbone, config.frozen_stages):
            layer.requires_grad_(False)  # unlike `freeze`, this lets BatchNorm statistics adapt to the data

    # Pretrained weights

    @classmethod
    def from_published_checkpoint(
        cls, path: Path, state_dict: StateDict, options: ImportConfig, class_names: list[str] | None
    ) -> ImportedModel | None:
        if not convert.is_published_checkpoint(state_dict):
            return None
        inferred_options = convert.infer_import_options(state_dict, path, options)
        config = TSMConfig(**{name: value for name, (value, _) in inferred_options.items() if name != "sampling"})
        sampling, _ = inferred_options["sampling"]
        input_spec = ClipSpec(config.modality, sampling, config.num_segments)

        if class_names is None:
            class_names = _create_index_class_names(config.num_classes)
        require(
            len(class_names) == config.num_classes,
            f"--classes {options.classes} lists {len(class_names)} classes, "
            f"but the checkpoint has {config.num_classes}.",
        )
        frame_config = FrameConfig(flow="tvl1" if config.modality == "Flow" else "none")
        model = cls(config, input_spec, ModelMetadata(frame_config, class_names))
        model._load_published_weights(state_dict, path)
        return ImportedModel(model.eval(), inferred_options)

    @classmethod
    def _open_source_model(cls, location: str, default_shift_div: int, open_model: ModelLoader) -> TSM:
        """Open the value of --tune-from, which is a kinoray model or a published checkpoint file."""
        path = Path(location).expanduser()
        if not path.is_file():
            model = open_model(location)
            require(
                model.family.name == FAMILY.name,
                f"--tune-from takes a TSM model, but {location} is a {model.family.name} model.",
            )
            return cast(TSM, model)

        state_dict = read_state_dict(path)
        require(
            convert.is_published_checkpoint(state_dict),
            f"{path} is not a checkpoint of the published TSM code: no key starts with base_model. "
            "If it contains only a backbone, pass it as --weights.",
        )
        shift_div = convert.infer_options_from_path(path).get("shift_div", default_shift_div)
        config = TSMConfig(**convert.infer_options_from_weights(state_dict, path), shift_div=shift_div)
        source = cls(config, metadata=ModelMetadata(classes=_create_index_class_names(config.num_classes)))
        source._load_published_weights(state_dict, path)
        return source

    def _load_published_weights(self, state_dict: StateDict, path: Path) -> None:
        load_state_dict_strict(self, convert.convert_state_dict(state_dict, self.state_dict(), path), path)

    def _load_backbone_weights(self, arch: str, weights: str) -> None:
        load_state_dict_strict(
            self.backbone,
            self._adapt_first_conv(read_image_weights(weights, arch)),
            f"--weights {weights}",
            allow_missing=["non_local"],
            allow_unexpected=get_classifier_names(arch),
        )

    def _load_source_weights(self, source: TSM, location: str) -> None:
        """Copy the weights of `source`, with its head if the classes match. Added non-local blocks stay new."""
        self._has_pretrained_head = source.metadata.classes == self.metadata.classes
        state_dict = self._adapt_first_conv(source.backbone.state_dict())
        load_state_dict_strict(self.backbone, state_dict, f"--tune-from {location}", allow_missing=["non_local"])
        if self._has_pretrained_head:
            self.head.load_state_dict(source.head.state_dict())

        head_description = "its head" if self._has_pretrained_head else "a new head"
        print_info(f"Fine-tuning {location} ({self.config.arch}) with {head_description}.")
        for name in _TEMPORAL_OPTIONS:
            source_value = getattr(source.config, name)
            value = getattr(self.config, name)
            if source_value != value:
                print_warning(f"{format_option_name(name)} is {value} in this run, but {source_value} in {location}.")

    def _adapt_first_conv(self, backbone_state_dict: StateDict) -> StateDict:
        key = f"{get_first_conv_name(self.backbone)}.weight"
        return adapt_input_channels(backbone_state_dict, key, self.backbone.get_parameter(key).shape[1])


class _StreamingStep(nn.Module):
    """Exposes `TSM.step` as a `forward` with flat inputs and outputs, as ONNX export requires."""

    def __init__(self, model: TSM) -> None:
        super().__init__()
        self.model = model

    def forward(self, frames: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        logits, next_state = self.model.step(frames, state)
        return logits, *next_state


def _create_normalization(config: TSMConfig) -> Normalize:
    if config.modality == "Flow":
        return Normalize(FLOW_MEAN, FLOW_STD)
    if config.modality == "RGBDiff":
        return Normalize([0.0], [1.0])  # as published, differences are taken between values in 0..1
    return Normalize(config.mean, config.std)


def _create_index_class_names(class_count: int) -> list[str]:
    return [str(index) for index in range(class_count)]
