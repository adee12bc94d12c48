import numpy as np
import pytest
import torch
import torch.nn.functional as F

from kinoray.device import get_fastest_precision
from kinoray.models.two_stream.fusion import FeatureShape, FusionLayer, SignedSqrtNorm

SPATIAL, TEMPORAL = torch.randn(2, 2, 3, 4, 5, 5, generator=torch.Generator().manual_seed(0)).relu()
WEIGHTED_SUM = 0.25 * SPATIAL + 0.75 * TEMPORAL


def create_layer(method, **options):
    return FusionLayer(method, FeatureShape(channels=4, size=5), FeatureShape(channels=4, size=5), **options)


def resize_temporal_features(temporal, spatial_size, temporal_size, output_shape):
    """Return `temporal` as a sum fusion aligns it with spatial features of `output_shape`."""
    layer = FusionLayer("sum", FeatureShape(2, spatial_size), FeatureShape(2, temporal_size))
    return layer(torch.zeros(1, 1, 2, *output_shape), temporal)


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("sum", SPATIAL + TEMPORAL),
        ("max", torch.where(SPATIAL > TEMPORAL, SPATIAL, TEMPORAL)),
        ("concat", torch.cat([SPATIAL, TEMPORAL], 2)),
    ],
    ids=["sum", "max", "concat"],
)
def test_parameter_free_fusion_matches_its_formula(method, expected):
    assert torch.equal(create_layer(method)(SPATIAL, TEMPORAL), expected)


def test_conv_fusion_matches_its_formula():
    layer = create_layer("conv", identity_init=False)
    weight = layer.convolution.weight[..., 0, 0, 0]
    mixed = torch.einsum("oc,btchw->btohw", weight, torch.cat([SPATIAL, TEMPORAL], 2))
    torch.testing.assert_close(layer(SPATIAL, TEMPORAL), (mixed + layer.convolution.bias[:, None, None]).relu())


def test_bilinear_fusion_matches_its_formula():
    signed_spatial = SPATIAL - 0.3
    outer_products = torch.einsum("btihw,btjhw->btij", signed_spatial, TEMPORAL).flatten(2).flatten(0, 1)
    signed_roots = outer_products.sign() * outer_products.abs().sqrt()
    features = SignedSqrtNorm()(create_layer("bilinear")(signed_spatial, TEMPORAL).flatten(0, 1))
    torch.testing.assert_close(features[..., 0, 0], signed_roots / signed_roots.norm(dim=1, keepdim=True))


def test_conv_fusion_is_initialized_as_a_weighted_sum():
    torch.testing.assert_close(create_layer("conv")(SPATIAL, TEMPORAL), WEIGHTED_SUM)


def test_3d_conv_fusion_is_initialized_as_a_blurred_weighted_sum():
    padded = F.pad(WEIGHTED_SUM, (1, 1, 1, 1, 0, 0, 1, 1))
    blurred = 0
    total_weight = 0
    for t, y, x in np.ndindex(3, 3, 3):
        weight = np.exp(-((t - 1) ** 2 + (y - 1) ** 2 + (x - 1) ** 2) / 2)
        blurred += weight * padded[:, t : t + 3, :, y : y + 5, x : x + 5]
        total_weight += weight
    torch.testing.assert_close(create_layer("conv", is_3d=True)(SPATIAL, TEMPORAL), blurred / total_weight)


def test_feature_maps_smaller_by_one_are_zero_padded():
    temporal = torch.ones(1, 1, 2, 13, 13)
    assert torch.equal(resize_temporal_features(temporal, 14, 13, (14, 14)), F.pad(temporal, (0, 1, 0, 1)))


def test_much_smaller_feature_maps_are_interpolated():
    upsampled = resize_temporal_features(torch.ones(1, 1, 2, 13, 13), 56, 13, (56, 56))
    torch.testing.assert_close(upsampled[..., 4:-4, 4:-4], torch.ones(1, 1, 2, 48, 48))
    assert upsampled.all()  # the interpolation reaches the borders


def test_fully_connected_outputs_on_whole_frames_are_resized():
    assert resize_temporal_features(torch.ones(1, 1, 2, 1, 1), 1, 1, (2, 4)).all()


@pytest.mark.skipif(get_fastest_precision(torch.device("cpu")) != "bf16", reason="this CPU has no bfloat16")
def test_bfloat16_gradient_for_two_chunks_matches_float32():
    layer = FusionLayer("conv", FeatureShape(64, 4), FeatureShape(64, 4), is_3d=True)
    features = torch.rand(8, 2, 64, 4, 4)
    (expected,) = torch.autograd.grad(layer(features, features).sum(), layer.convolution.weight)
    for _ in range(3):
        torch.full([2**20], 1e30)  # exposes a kernel that reads uninitialized memory
        with torch.autocast("cpu", torch.bfloat16):
            (gradient,) = torch.autograd.grad(layer(features, features).sum(), layer.convolution.weight)
        torch.testing.assert_close(gradient, expected, atol=0, rtol=0.02)
