import numpy as np
import pytest

from kinoray.data.clip_spec import ClipSpec
from kinoray.data.input_spec import TestProtocol
from tests.support.datasets import InMemoryVideo
from tests.support.media import get_frame_indices, make_indexed_frames, make_texture


def render_stacked_frame_indices(frame_count):
    spec = ClipSpec("RGBDiff", num_segments=2, crop_size=16, short_side=16)
    (clip,) = spec.render_test_views(InMemoryVideo(make_indexed_frames(frame_count)))["clips"]
    return [get_frame_indices(np.split(segment, 6, axis=-1)) for segment in clip]


def test_segments_stack_consecutive_frames():
    assert render_stacked_frame_indices(25) == [[5, 6, 7, 8, 9, 10], [15, 16, 17, 18, 19, 20]]


def test_stacks_of_short_video_repeat_last_frame():
    assert render_stacked_frame_indices(3) == [[0, 1, 2, 2, 2, 2]] * 2


def test_flip_negates_only_x_flow():
    frames = [np.roll(make_texture(128, 128), (step, 2 * step), (0, 1)) for step in range(7)]
    spec = ClipSpec("Flow", num_segments=1, crop_size=56, short_side=64, test_crops=10)
    center_and_flipped_center = spec.render_test_views(InMemoryVideo(frames, with_flow=True))["clips"][[4, 9]]
    # At a short side of 128, the stored values span ±10 pixels.
    motion = (np.median(center_and_flipped_center, axis=(1, 2, 3)) - 127.5) * 10 / 127.5
    np.testing.assert_allclose(motion, [[2, 1] * 5, [-2, 1] * 5], atol=0.2)


@pytest.mark.parametrize(
    ("protocol", "expected"),
    [
        (TestProtocol(), ClipSpec(sampling="dense")),
        (TestProtocol(sampling="twice", test_crops=3), ClipSpec(sampling="twice", test_crops=3)),
        (TestProtocol(full_res=True), ClipSpec(sampling="dense", crop_size=256)),
    ],
)
def test_test_protocol_overrides_spec(protocol, expected):
    assert ClipSpec(sampling="dense").apply_test_protocol(protocol) == expected
