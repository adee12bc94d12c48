"""Starting TASED-Net from S3D checkpoints."""

import pytest
import torch
from torchvision.models.video import S3D, S3D_Weights

from kinoray.errors import UserError
from kinoray.models.tased.config import TASEDConfig
from kinoray.models.tased.model import TASED


def to_published_key(torchvision_key):
    """Return the key that the S3D checkpoint of the TASED-Net authors has for `torchvision_key`."""
    if torchvision_key.startswith("classifier.1."):
        return torchvision_key.replace("classifier.1.", "module.fc.0.")
    key = torchvision_key.replace("features", "module.base").replace("branch0.", "branch0.0.")
    *path, attribute = key.split(".")
    layer_type = ["conv", "bn"][int(path[-1])]
    is_separable = len(path) == 7 if "branch" in key else path[2] in ("0", "3")
    if is_separable:
        suffix = ["s", "t"][int(path[-2])]
        return ".".join([*path[:-2], f"{layer_type}_{suffix}", attribute])
    return ".".join([*path[:-1], layer_type, attribute])


def assert_encoder_equals(model, s3d):
    torch.testing.assert_close(model.encoder.state_dict(), s3d.features.state_dict(), atol=0, rtol=0)


@pytest.fixture(scope="module")
def s3d():
    torch.manual_seed(1)
    return S3D()


@pytest.fixture(scope="module")
def model_from_torchvision(s3d, tmp_path_factory):
    torch_home = tmp_path_factory.mktemp("torch")
    cached_path = torch_home / "hub/checkpoints" / S3D_Weights.KINETICS400_V1.url.rpartition("/")[2]
    cached_path.parent.mkdir(parents=True)
    torch.save(s3d.state_dict(), cached_path)  # torch does not download a file that is in its cache
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_HOME", str(torch_home))
        return TASED.from_encoder_weights(TASEDConfig(), "kinetics")


@pytest.fixture(scope="module")
def published_state_dict(s3d):
    state_dict = {to_published_key(key): tensor for key, tensor in s3d.state_dict().items()}
    assert "module.base.15.branch2.1.bn_t.running_var" in state_dict
    return state_dict


@pytest.fixture(scope="module")
def model_from_published_s3d(published_state_dict, tmp_path_factory):
    path = tmp_path_factory.mktemp("s3d") / "s3d.pt"
    torch.save(published_state_dict, path)
    return TASED.from_encoder_weights(TASEDConfig(), str(path))


def test_torchvision_weights_are_loaded_into_the_encoder(model_from_torchvision, s3d):
    assert_encoder_equals(model_from_torchvision, s3d)


def test_torchvision_weights_use_the_kinetics_normalization(model_from_torchvision):
    white = model_from_torchvision.normalize(torch.full((3,), 255, dtype=torch.uint8))
    assert white.tolist() == pytest.approx([0.56784 / 0.22803, 0.605334 / 0.22145, 0.62355 / 0.216989], abs=1e-4)


def test_published_s3d_weights_are_loaded_into_the_encoder(model_from_published_s3d, s3d):
    assert_encoder_equals(model_from_published_s3d, s3d)


def test_published_s3d_weights_use_the_default_normalization(model_from_published_s3d):
    assert model_from_published_s3d.config.mean == model_from_published_s3d.config.std == (0.5, 0.5, 0.5)


def test_s3d_checkpoint_with_a_missing_layer_is_rejected(published_state_dict, tmp_path):
    torch.save({key: tensor for key, tensor in published_state_dict.items() if "base.9." not in key}, tmp_path / "a.pt")
    with pytest.raises(UserError, match=r"Missing keys: encoder\.9\."):
        TASED.from_encoder_weights(TASEDConfig(), str(tmp_path / "a.pt"))


def test_whole_model_is_rejected_as_encoder_weights(tmp_path):
    torch.save({"convtsp1.0.weight": torch.zeros(1)}, tmp_path / "a.pt")
    with pytest.raises(UserError, match="Pass it as --tune-from"):
        TASED.from_encoder_weights(TASEDConfig(), str(tmp_path / "a.pt"))
