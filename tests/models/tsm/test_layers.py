import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from kinoray.models.tsm.layers import NonLocalBlock, TemporalMaxPool, TemporalShift


def compute_reference_shift(features, num_segments, shift_div, online):
    clips = features.unflatten(0, (-1, num_segments))
    fold = features.shape[1] // shift_div
    padding = torch.zeros_like(clips[:, :1])
    previous_frames = torch.cat([padding, clips[:, :-1]], dim=1)
    next_frames = torch.cat([clips[:, 1:], padding], dim=1)
    if online:
        groups = [previous_frames[:, :, :fold], clips[:, :, fold:]]
    else:
        groups = [next_frames[:, :, :fold], previous_frames[:, :, fold : 2 * fold], clips[:, :, 2 * fold :]]
    return torch.cat(groups, dim=2).flatten(0, 1)


@st.composite
def shift_cases(draw):
    """A shift, an input for it, and the expected output."""
    num_segments = draw(st.integers(1, 6))
    shift_div = draw(st.integers(2, 8))
    online = draw(st.booleans())
    features = torch.randn(draw(st.integers(1, 3)) * num_segments, draw(st.integers(2, 20)), 3, 2)
    memory_format = draw(st.sampled_from([torch.channels_last, torch.contiguous_format]))
    features = features.contiguous(memory_format=memory_format).requires_grad_()
    expected = compute_reference_shift(features, num_segments, shift_div, online)
    return TemporalShift(num_segments, shift_div, online), features, expected


@given(shift_cases())
def test_shift_matches_its_definition(case):
    shift, features, expected = case
    assert torch.equal(shift(features), expected)


@given(shift_cases())
def test_shift_gradient_matches_autograd(case):
    shift, features, expected_output = case
    output_gradient = torch.randn_like(features)
    (gradient,) = torch.autograd.grad(shift(features), features, output_gradient)
    (expected,) = torch.autograd.grad(expected_output, features, output_gradient)
    assert torch.equal(gradient, expected)


@given(shift_cases())
def test_shift_does_not_modify_its_input(case):
    shift, features, _ = case
    original = features.detach().clone()
    shift(features)
    assert torch.equal(features, original)


@given(shift_cases())
def test_shift_preserves_the_memory_format(case):
    shift, features, _ = case
    assert shift(features).stride() == features.stride()


@pytest.mark.parametrize("num_segments", [1, 2, 5, 8])
def test_temporal_max_pool_matches_max_pool3d(num_segments):
    features = torch.randn(2 * num_segments, 6, 3, 4)
    volume = features.unflatten(0, (2, num_segments)).transpose(1, 2)
    expected = F.max_pool3d(volume, (3, 1, 1), (2, 1, 1), (1, 0, 0)).transpose(1, 2).flatten(0, 1)
    assert torch.equal(TemporalMaxPool(num_segments)(features), expected)


def test_non_local_block_is_initialized_as_the_identity():
    features = torch.randn(4, 8, 4, 4)
    assert torch.equal(NonLocalBlock(8, num_segments=2).eval()(features), features)


def test_non_local_block_attends_within_each_clip():
    torch.manual_seed(0)
    block = NonLocalBlock(8, num_segments=2).eval()
    torch.nn.init.ones_(block.norm.weight)
    features = torch.randn(4, 8, 4, 4)
    perturbed = features.clone()
    perturbed[1] += 1
    change_per_frame = (block(perturbed) - block(features)).abs().flatten(1).amax(1)
    assert change_per_frame[0] > 1e-3
    assert change_per_frame[2:].max() == 0
