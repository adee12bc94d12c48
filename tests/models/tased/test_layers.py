import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from kinoray.models.tased.config import TASEDConfig
from kinoray.models.tased.layers import (
    SeparableMaxPool3d,
    TemporalConv3d,
    create_decoder,
    max_pool_with_indices,
    max_unpool,
)


@given(seed=st.integers(0, 999), kernel_size=st.sampled_from([2, 3]))
def test_unpooling_keeps_the_last_value_for_a_repeated_index(seed, kernel_size):
    torch.manual_seed(seed)
    _, indices = max_pool_with_indices(torch.randint(5, (2, 3, 2, 6, 8)).float(), kernel_size)
    values = torch.randn(indices.shape)
    expected = torch.zeros(2 * 3, 2 * 6 * 8)
    for plane, plane_values, plane_indices in zip(expected, values.view(6, -1), indices.reshape(6, -1), strict=True):
        for value, index in zip(plane_values, plane_indices, strict=True):
            plane[index] = value
    assert torch.equal(max_unpool(values, indices), expected.view(2, 3, 2, 6, 8))


@given(
    pool_arguments=st.sampled_from(
        [(3, 1, 1), (3, 2, 1), ((1, 3, 3), (1, 2, 2), (0, 1, 1)), ((4, 1, 1), None, 0), (1, None, 0)]
    ),
    size=st.tuples(st.integers(4, 7), st.integers(1, 6), st.integers(1, 6)),
)
def test_separable_pooling_matches_max_pool3d(pool_arguments, size):
    features = torch.randn(2, 3, *size).contiguous(memory_format=torch.channels_last_3d)
    assert torch.equal(SeparableMaxPool3d(*pool_arguments)(features), F.max_pool3d(features, *pool_arguments))


def test_temporal_convolution_matches_conv3d():
    conv = nn.Conv3d(3, 4, (7, 1, 1), stride=(2, 1, 1), padding=(3, 0, 0), bias=False)
    features = torch.randn(2, 3, 8, 4, 5)
    torch.testing.assert_close(TemporalConv3d(conv)(features), conv(features))


def test_temporal_convolution_does_not_change_the_random_state():
    conv = nn.Conv3d(3, 4, (3, 1, 1))
    random_state = torch.get_rng_state()
    TemporalConv3d(conv)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("num_frames", [4, 8, 16, 32, 48])
@pytest.mark.parametrize("decoder", ["released", "late", "early-two-step", "late-two-step"])
def test_last_decoder_stage_returns_one_frame_at_four_times_the_size(num_frames, decoder):
    with torch.device("meta"):
        last_stage = create_decoder(TASEDConfig(num_frames=num_frames, decoder=decoder))[-1]
        assert last_stage(torch.empty(2, 192, max(1, num_frames // 8), 8, 8)).shape == (2, 4, 1, 32, 32)
