"""Grouping a model's parameters by learning rate and weight decay."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class LearningRateOverride:
    """A learning rate of `scale` times the scheduled one, plus `constant`."""

    scale: float = 1
    constant: float = 0


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters that the optimizer treats alike."""

    parameters: list[nn.Parameter]
    lr_override: LearningRateOverride
    weight_decay: float


def group_parameters(
    model: nn.Module,
    weight_decay: float,
    lr_overrides: Mapping[str, LearningRateOverride] | None = None,
    bias_lr_scale: float = 1,
) -> list[ParameterGroup]:
    """Group the trainable parameters of `model`.

    Args:
        model: The model.
        weight_decay: Applies to matrices and kernels. Biases and normalization layers have none.
        lr_overrides: By module name. An override applies to all parameters inside its module.
        bias_lr_scale: A further factor for the biases of all layers but BatchNorm.

    Returns:
        One group for each combination of learning rate and weight decay.
    """
    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        matches = (override for prefix, override in (lr_overrides or {}).items() if name.startswith(f"{prefix}."))
        override = next(matches, LearningRateOverride())
        module_name, _, attribute = name.rpartition(".")
        if attribute == "bias" and not isinstance(model.get_submodule(module_name), nn.modules.batchnorm._BatchNorm):
            override = LearningRateOverride(bias_lr_scale * override.scale, override.constant)
        groups[override, weight_decay if parameter.ndim > 1 else 0.0].append(parameter)
    return [ParameterGroup(parameters, override, decay) for (override, decay), parameters in groups.items()]
