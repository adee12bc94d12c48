"""Reading published TASED-Net and S3D checkpoints. This is the only module that knows their state-dict keys."""

from dataclasses import replace
from pathlib import Path

from torch import Tensor
from torchvision.models.video import S3D_Weights

from kinoray.errors import UserError, require
from kinoray.models.tased.config import TASEDConfig
from kinoray.models.weights import RenameRule, StateDict, read_state_dict, rename_keys

S3D_CLASSIFIER_PREFIXES = ("classifier.", "fc.")  # torchvision's, and that of the TASED-Net authors

# The authors' S3D numbers all layers in `base`. Their TASED-Net numbers them separately in `base1` to `base4`.
_FIRST_LAYER_INDICES = {"base": 0, "base1": 0, "base2": 5, "base3": 8, "base4": 14}
_SUBLAYER_NAMES = {"conv": "0", "bn": "1", "conv_s": "0.0", "bn_s": "0.1", "conv_t": "1.0", "bn_t": "1.1"}
_RENAME_RULES: tuple[RenameRule, ...] = (
    (r"^features\.", "encoder."),  # torchvision's S3D
    (r"^(base[1-4]?)\.(\d+)\.", lambda match: f"encoder.{_FIRST_LAYER_INDICES[match[1]] + int(match[2])}."),
    (r"\.branch0\.0\.(?=conv|bn)", ".branch0."),
    (r"\.((?:conv|bn)(?:_[st])?)\.", lambda match: f".{_SUBLAYER_NAMES[match[1]]}."),
    (r"^convtsp4\.13\.", "head."),
    (r"^convtsp(\d)\.", lambda match: f"decoder.{int(match[1]) - 1}."),
)


def is_published_checkpoint(state_dict: StateDict) -> bool:
    """Return whether `state_dict` is a whole TASED-Net with the keys of the published code."""
    return any(key.startswith("convtsp") for key in state_dict)


def convert_state_dict(state_dict: StateDict, source: object) -> dict[str, Tensor]:
    """Return a TASED-Net or S3D `state_dict` with kinoray's keys. `source` names its origin in errors."""
    return rename_keys(state_dict, _RENAME_RULES, source)


def read_s3d_weights(weights: str) -> StateDict:
    """Return the S3D state dict that the `--weights` value `weights` selects: "kinetics" or the path of a file."""
    state_dict = _download_kinetics_weights() if weights == "kinetics" else read_state_dict(Path(weights).expanduser())
    require(
        not is_published_checkpoint(state_dict),
        f"--weights {weights} contains a whole TASED-Net, not only an encoder. Pass it as --tune-from.",
    )
    return state_dict


def apply_s3d_normalization(config: TASEDConfig, state_dict: StateDict) -> TASEDConfig:
    """Return `config` with the input normalization that the S3D weights in `state_dict` expect."""
    is_torchvision_checkpoint = any(key.startswith("features.") for key in state_dict)
    if not is_torchvision_checkpoint:
        return config
    transforms = S3D_Weights.KINETICS400_V1.transforms()
    return replace(config, mean=tuple(transforms.mean), std=tuple(transforms.std))


def _download_kinetics_weights() -> StateDict:
    try:
        return S3D_Weights.KINETICS400_V1.get_state_dict(check_hash=True, weights_only=True)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"Cannot download S3D's Kinetics-400 weights from {S3D_Weights.KINETICS400_V1.url} ({error}). "
            "Run once with network access, pass --weights FILE, or train from scratch with --weights none."
        ) from error
