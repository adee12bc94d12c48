"""TASED-Net (Min and Corso, 2019), which predicts where people look in the last frame of a window."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from kinoray.config.options import reject_options
from kinoray.data.dataset import Dataset
from kinoray.data.window_spec import WindowSpec
from kinoray.errors import require
from kinoray.models.base import ImportedModel, ModelLoader, ModelMetadata, SaliencyModel, VideoModel
from kinoray.models.importing import FROM_PAPER, FROM_WEIGHTS, ImportConfig
from kinoray.models.layers import Normalize
from kinoray.models.parameter_groups import LearningRateOverride, ParameterGroup, group_parameters
from kinoray.models.tased import convert
from kinoray.models.tased.config import FAMILY, SPATIAL_STRIDE, TASEDConfig, TASEDTrainConfig
from kinoray.models.tased.layers import (
    DECODER_OUTPUT_CHANNELS,
    LAST_STAGE_START,
    MIXED_3_START,
    MIXED_4_START,
    UPSAMPLED_CHANNELS,
    SeparableMaxPool3d,
    create_decoder,
    create_encoder,
    create_upsampler,
    fold_batch_norms,
    max_pool_with_indices,
    max_unpool,
)
from kinoray.models.tased.sliding_window import SlidingWindowPredictor
from kinoray.models.weights import StateDict, load_state_dict_strict, read_state_dict
from kinoray.tasks.saliency import check_gaze

INITIAL_HEAD_BIAS = -4  # most of a saliency map is near zero, and the sigmoid must leave headroom for the peaks


class TASED(SaliencyModel):
    """Maps uint8 clips `(batch, time, height, width, 3)` to saliency maps `(batch, height, width)` in 0..1."""

    family = FAMILY
    config_class = TASEDConfig
    config: TASEDConfig

    def __init__(self, config: TASEDConfig, input_spec: None = None, metadata: ModelMetadata | None = None) -> None:
        super().__init__(config, WindowSpec(config.num_frames, config.height, config.width), metadata)
        self.normalize = Normalize(config.mean, config.std)
        self.encoder = create_encoder(config)
        # The early feature maps have more frames than the decoder, so they are pooled over time before they
        # provide pooling indices. The paper calls this auxiliary pooling.
        self.auxiliary_pool = SeparableMaxPool3d((config.num_frames // 2 // config.encoded_frame_count, 1, 1))
        self.decoder = create_decoder(config)
        self.upsamplers = nn.ModuleList(
            create_upsampler(config.upsampling, channels) for channels in UPSAMPLED_CHANNELS
        )
        self.head = nn.Conv3d(DECODER_OUTPUT_CHANNELS, 1, 1)
        nn.init.constant_(self.head.get_parameter("bias"), INITIAL_HEAD_BIAS)
        self.to(memory_format=torch.channels_last_3d)

    # Inference

    def forward(self, clips: Tensor) -> Tensor:
        num_frames = self.config.num_frames
        if (
            clips.dtype != torch.uint8
            or clips.ndim != 5
            or (clips.shape[1], clips.shape[4]) != (num_frames, 3)
            or any(side % SPATIAL_STRIDE for side in clips.shape[2:4])
        ):
            raise ValueError(
                f"expected uint8 clips (batch, {num_frames}, height, width, 3) whose height and width are multiples "
                f"of {SPATIAL_STRIDE}, not {clips.dtype} {tuple(clips.shape)}"
            )
        return self.decode(*self.encode(self.preprocess(clips), lambda layers, features: layers(features)))

    def preprocess(self, clips: Tensor) -> Tensor:
        """Return uint8 `clips` as normalized, channels-last floats `(batch, 3, time, height, width)`."""
        return self.normalize(clips).movedim(-1, 1)

    def encode(self, inputs: Any, apply_layers: Callable[[nn.Module, Any], Any]) -> tuple[Any, ...]:
        """Run the encoder up to its last spatial pooling.

        Args:
            inputs: The preprocessed clips, in the representation that `apply_layers` works on.
            apply_layers: Returns the output of some layers for an input. Sliding-window inference caches in it.

        Returns:
            The arguments of `decode`: the deepest feature maps and, for unpooling, the two auxiliary feature maps.
        """
        stem_features = apply_layers(self.encoder[:MIXED_3_START], inputs)
        mixed_3_features = apply_layers(self.encoder[MIXED_3_START:MIXED_4_START], stem_features)
        auxiliary_features = []
        if self.config.upsampling == "unpool":
            auxiliary_features = [
                apply_layers(self.auxiliary_pool, early) for early in (mixed_3_features, stem_features)
            ]
        return apply_layers(self.encoder[MIXED_4_START:LAST_STAGE_START], mixed_3_features), *auxiliary_features

    def decode(self, features: Tensor, *auxiliary_features: Tensor) -> Tensor:
        """Return the saliency maps, given the `features` and `auxiliary_features` that `encode` returned."""
        features, deepest_indices = max_pool_with_indices(features, kernel_size=2)
        auxiliary_indices = [max_pool_with_indices(early.detach(), kernel_size=3)[1] for early in auxiliary_features]
        pooling_indices = [deepest_indices, *auxiliary_indices]
        features = self.encoder[LAST_STAGE_START:](features)
        for stage_index, upsampler in enumerate(self.upsamplers):
            features = self.decoder[stage_index](features)
            if self.config.upsampling == "unpool":
                features = max_unpool(features, pooling_indices[stage_index])
            else:
                features = upsampler(features)
        features = self.decoder[-1](features)
        with torch.autocast(features.device.type, enabled=False):  # bfloat16 would cause banding in the map
            return self.head(features.to(self.head.weight.dtype))[:, 0, 0].sigmoid()

    def optimize_for_inference(self) -> Self:
        """Return a frozen copy whose BatchNorm layers are folded into their convolutions."""
        model = copy.deepcopy(self).eval().requires_grad_(False)
        fold_batch_norms(model)
        return model.to(memory_format=torch.channels_last_3d)

    def create_window_predictor(self) -> SlidingWindowPredictor:
        """Return a predictor for the windows of one video, which reuses the activations that they share."""
        return SlidingWindowPredictor(self)

    # Training

    @classmethod
    def from_train_config(cls, config: TASEDTrainConfig, dataset: Dataset, open_model: ModelLoader) -> Self:
        model_config = config.create_model_config()
        check_gaze(dataset, "train", config.fold)  # before any download
        metadata = ModelMetadata(dataset.manifest.frame_config, fold=config.fold)
        if config.tune_from:
            source = cls._open_source_model(config.tune_from, open_model)
            model = cls(replace(model_config, mean=source.config.mean, std=source.config.std), metadata=metadata)
            model._load_source_weights(source, config.tune_from)
            return model
        if config.weights == "none":
            return cls(model_config, metadata=metadata)
        return cls.from_encoder_weights(model_config, config.weights, metadata)

    @classmethod
    def check_train_config(cls, config: TASEDTrainConfig, open_model: ModelLoader) -> None:
        config.create_model_config()

    def get_parameter_groups(self, config: TASEDTrainConfig) -> list[ParameterGroup]:
        """Give the encoder the constant learning rate `config.encoder_lr`, if that is set."""
        lr_overrides = {}
        if config.encoder_lr is not None:
            lr_overrides["encoder"] = LearningRateOverride(scale=0, constant=config.encoder_lr)
        return group_parameters(self, config.weight_decay, lr_overrides)

    # Pretrained weights

    @classmethod
    def from_encoder_weights(cls, config: TASEDConfig, weights: str, metadata: ModelMetadata | None = None) -> Self:
        """Return a model with a pretrained encoder and a new decoder.

        Args:
            config: The architecture.
            weights: "kinetics", or an S3D checkpoint file in torchvision's format or that of the TASED-Net authors.
            metadata: The metadata of the model.
        """
        state_dict = convert.read_s3d_weights(weights)
        model = cls(convert.apply_s3d_normalization(config, state_dict), metadata=metadata)
        load_state_dict_strict(
            model,
            convert.convert_state_dict(state_dict, weights),
            f"--weights {weights}",
            allow_missing=["decoder.", "upsamplers.", "head."],
            allow_unexpected=convert.S3D_CLASSIFIER_PREFIXES,
        )
        return model

    @classmethod
    def from_published_checkpoint(
        cls, path: Path, state_dict: StateDict, options: ImportConfig, class_names: list[str] | None
    ) -> ImportedModel | None:
        if not convert.is_published_checkpoint(state_dict):
            return None
        reject_options(
            options, ["classes", "num_segments", "shift_div", "sampling", "online"], "classifier checkpoints"
        )
        model = cls._load_released_model(state_dict, path)
        inferred_options = {
            "arch": ("TASED-Net", FROM_WEIGHTS),
            "num_frames": (model.config.num_frames, FROM_WEIGHTS),
            "upsampling": (model.config.upsampling, FROM_WEIGHTS),
            "decoder": (model.config.decoder, FROM_WEIGHTS),
            "height": (model.config.height, FROM_PAPER),
            "width": (model.config.width, FROM_PAPER),
        }
        return ImportedModel(model, inferred_options)

    @classmethod
    def _load_released_model(cls, state_dict: StateDict, path: Path) -> Self:
        model = cls(TASEDConfig())
        load_state_dict_strict(model, convert.convert_state_dict(state_dict, path), path)
        return model.eval()

    @classmethod
    def _open_source_model(cls, location: str, open_model: ModelLoader) -> VideoModel:
        """Open the value of --tune-from, which is a kinoray model or a published checkpoint file."""
        path = Path(location).expanduser()
        if path.is_file():
            return cls._load_released_model(read_state_dict(path), path)
        model = open_model(location)
        require(
            model.family.name == FAMILY.name,
            f"--tune-from takes a TASED-Net saliency model, but {location} is a {model.family.name} model.",
        )
        return model

    def _load_source_weights(self, source: VideoModel, location: str) -> None:
        """The input size may differ from that of `source`, and so may the window length if no shape changes."""
        require(
            _get_weight_shapes(self) == _get_weight_shapes(source)
            and self.config.upsampling == source.config.upsampling,
            f"--tune-from {location} has a different architecture. Add: --num-frames {source.config.num_frames} "
            f"--upsampling {source.config.upsampling} --decoder {source.config.decoder}",
        )
        self.load_state_dict(source.state_dict())


def _get_weight_shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in model.state_dict().items()}
