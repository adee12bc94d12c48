import pytest
import safetensors.torch
import torch
from torch import nn

from kinoray.errors import UserError
from kinoray.models.weights import load_state_dict_strict, read_state_dict, rename_keys, resolve_imagenet_name

WEIGHT = torch.arange(6.0).view(2, 3)
BIAS = torch.ones(2)


def test_checkpoint_wrappers_are_removed(tmp_path):
    torch.save({"epoch": 3, "state_dict": {"module.weight": WEIGHT}}, tmp_path / "a.pth")
    torch.testing.assert_close(read_state_dict(tmp_path / "a.pth"), {"weight": WEIGHT})


def test_safetensors_file_is_read(tmp_path):
    safetensors.torch.save_file({"weight": WEIGHT}, tmp_path / "a.safetensors")
    torch.testing.assert_close(read_state_dict(tmp_path / "a.safetensors"), {"weight": WEIGHT})


def test_checkpoint_with_a_pickled_function_is_rejected(tmp_path):
    torch.save({"conv1.weight": print}, tmp_path / "code.pth")
    with pytest.raises(UserError, match="does not contain a state dict"):
        read_state_dict(tmp_path / "code.pth")


def test_missing_file_is_reported(tmp_path):
    with pytest.raises(UserError, match=r"missing\.pt does not exist"):
        read_state_dict(tmp_path / "missing.pt")


@pytest.mark.parametrize(
    ("state_dict", "message"),
    [
        ({"weight": WEIGHT}, "Missing keys: bias"),
        ({"weight": WEIGHT, "bias": BIAS, "extra": BIAS}, "Unexpected keys: extra"),
        ({"weight": WEIGHT.T, "bias": BIAS}, "Shape mismatch: weight"),
    ],
)
def test_mismatched_state_dict_is_rejected(state_dict, message):
    with pytest.raises(UserError, match=message):
        load_state_dict_strict(nn.Linear(3, 2), state_dict, "a.pth")


def test_allowed_keys_may_be_missing_or_unexpected():
    layer = nn.Linear(3, 2)
    initial_bias = layer.bias.detach().clone()
    state_dict = {"weight": WEIGHT, "fc.bias": BIAS}
    load_state_dict_strict(layer, state_dict, "a.pth", allow_missing=["bias"], allow_unexpected=["fc."])
    torch.testing.assert_close(dict(layer.state_dict()), {"weight": WEIGHT, "bias": initial_bias})


def test_renaming_two_keys_to_one_is_rejected():
    with pytest.raises(UserError, match="both map to the key bias"):
        rename_keys({"a.bias": BIAS, "b.bias": BIAS}, [(r"^\w\.", "")], "a.pth")


@pytest.mark.parametrize(("arch", "expected"), [("resnet18", "resnet18.tv_in1k"), ("resnet18.a1_in1k",) * 2])
def test_torchvision_weights_are_the_default_imagenet_weights(arch, expected):
    assert resolve_imagenet_name(arch) == expected
