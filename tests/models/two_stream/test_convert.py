"""Starting a stream from the weights of an image model."""

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from torchvision.models import vgg16

from kinoray.errors import UserError
from kinoray.models.two_stream.config import TwoStreamConfig
from kinoray.models.two_stream.model import TwoStream
from tests.support.models import create_random_clips


def normalize_frames(frames, config):
    return ((frames / 255 - torch.tensor(config.mean)) / torch.tensor(config.std)).permute(0, 3, 1, 2)


class TestVGG16:
    @pytest.fixture(scope="class")
    @staticmethod
    def stream_and_reference():
        """A spatial stream with all the weights of torchvision's VGG-16, whose head has linear layers."""
        reference = vgg16(num_classes=3).eval().requires_grad_(False)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("kinoray.models.weights.download_imagenet_weights", lambda _: reference.state_dict())
            stream = TwoStream.from_image_weights(TwoStreamConfig(num_classes=3, spatial="vgg16"), "imagenet")
        stream.eval().requires_grad_(False)
        stream.towers.rgb.fc8[1].weight.copy_(reference.classifier[6].weight[..., None, None])
        return stream, reference

    def test_logits_of_a_crop_match_torchvision(self, stream_and_reference):
        stream, reference = stream_and_reference
        clips = create_random_clips(1, 1, 224, 224, 3)
        expected = reference(normalize_frames(clips[0], stream.config))
        torch.testing.assert_close(stream(clips), expected, atol=1e-5, rtol=1e-3)

    def test_convolutional_head_averages_the_linear_head_over_positions(self, stream_and_reference):
        stream, reference = stream_and_reference
        pool5 = torch.rand(1, 512, 8, 10)
        windows = [pool5[..., y : y + 7, x : x + 7] for y, x in np.ndindex(2, 4)]
        expected = torch.stack([reference.classifier(window.flatten(1)) for window in windows]).mean(0)
        relu5 = F.interpolate(pool5, scale_factor=2)
        logits = stream.compute_head_logits({"rgb": relu5[None]})[:, 0]
        torch.testing.assert_close(logits, expected, atol=1e-5, rtol=1e-3)


@pytest.fixture(scope="module")
def resnet():
    return timm.create_model("resnet10t", num_classes=3, zero_init_last=False).eval()


@pytest.fixture(scope="module")
def resnet_file(resnet, tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "resnet10t.safetensors"
    safetensors.torch.save_file(resnet.state_dict(), path)
    return str(path)


def test_resnet_tower_computes_the_features_of_timm(resnet, resnet_file):
    config = TwoStreamConfig(num_classes=3, spatial="resnet10t", crop_size=32)
    stream = TwoStream.from_image_weights(config, resnet_file).eval()
    frames = create_random_clips(3, 32, 32, 3)
    expected = resnet.forward_features(normalize_frames(frames, stream.config))
    torch.testing.assert_close(stream.extract_features("rgb", frames), expected)


def test_first_convolution_for_flow_repeats_the_mean_rgb_kernel(resnet, resnet_file):
    config = TwoStreamConfig(num_classes=3, temporal="resnet10t", crop_size=32)
    stream = TwoStream.from_image_weights(config, resnet_file)
    assert torch.equal(stream.towers.flow.relu1[0][0].weight[:, 19], resnet.conv1[0].weight.mean(1))


def test_weights_of_another_architecture_are_rejected(resnet_file):
    with pytest.raises(UserError, match="does not match a resnet18 tower"):
        TwoStream.from_image_weights(TwoStreamConfig(num_classes=3, spatial="resnet18", crop_size=32), resnet_file)
