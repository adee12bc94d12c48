"""Optical flow estimation and its 8-bit encoding."""

import cv2
import numpy as np
import pytest

from kinoray.video import flow
from kinoray.video.frame_config import FrameConfig
from kinoray.video.tvl1 import compute_tvl1_flow
from tests.support.media import make_texture

ESTIMATORS = {"dis": flow.compute_dis_flow, "tvl1": compute_tvl1_flow}


def make_translating_frames(count, dx, dy, height=96, width=128):
    """Return grayscale frames of a texture that moves by (`dx`, `dy`) pixels per frame."""
    texture = make_texture(height, width)[..., 0]
    frames = []
    for index in range(count):
        matrix = np.float32([[1, 0, dx * index], [0, 1, dy * index]])
        frames.append(
            cv2.warpAffine(texture, matrix, (width, height), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_WRAP)
        )
    return np.array(frames)


def encode_jpeg(image):
    return cv2.imencode(".jpg", image)[1].tobytes()


@pytest.mark.parametrize("method", ESTIMATORS)
@pytest.mark.parametrize("motion", [(0, 0), (2.5, -1), (-0.5, 3)])
def test_translation_is_recovered(method, motion):
    field = ESTIMATORS[method](make_translating_frames(2, *motion))[0, :, 12:-12, 12:-12]
    endpoint_errors = np.linalg.norm(field - np.reshape(motion, (2, 1, 1)), axis=0)
    assert endpoint_errors.mean() < 0.15


def test_tvl1_preserves_motion_boundaries():
    frames = make_translating_frames(2, 0, 0)
    moving_object = make_texture(40, 40, seed=1)[..., 0]
    frames[0, 30:70, 40:80] = moving_object
    frames[1, 30:70, 42:82] = moving_object
    flow_x = compute_tvl1_flow(frames)[0, 0]
    assert np.abs(flow_x[34:66, 44:76] - 2).mean() < 0.1
    assert np.abs(flow_x[:26]).mean() < 0.05


@pytest.mark.parametrize("method", ESTIMATORS)
def test_flow_of_a_pair_is_independent_of_its_batch(method):
    frames = np.concatenate([make_translating_frames(2, 1, 0, 48, 64), make_translating_frames(2, 0, 2, 48, 64)])
    estimate_flow = ESTIMATORS[method]
    np.testing.assert_allclose(estimate_flow(frames)[2], estimate_flow(frames[2:])[0], atol=1e-3)


@pytest.mark.parametrize("method", ESTIMATORS)
@pytest.mark.parametrize(("frame_count", "field_count", "shape"), [(1, 1, (32, 32)), (2, 1, (1, 1)), (3, 2, (3, 700))])
def test_short_and_tiny_videos_produce_flow_images(method, frame_count, field_count, shape):
    jpegs = [encode_jpeg(np.full(shape, 100, np.uint8))] * frame_count
    images = list(flow.compute_flow_images(jpegs, FrameConfig(flow=method)))
    expected_rows = [(kind, index) for index in range(field_count) for kind in ("flow_x", "flow_y")]
    assert [(image.kind, image.frame) for image in images] == expected_rows
    assert cv2.imdecode(np.frombuffer(images[0].data, np.uint8), cv2.IMREAD_UNCHANGED).shape == shape


def test_batch_size_does_not_change_flow_images(monkeypatch):
    jpegs = [encode_jpeg(frame) for frame in make_translating_frames(6, 1, 1)]
    expected = list(flow.compute_flow_images(jpegs, FrameConfig(flow="dis")))
    monkeypatch.setattr(flow, "CPU_PIXELS_PER_BATCH", 2 * 96 * 128)
    assert list(flow.compute_flow_images(jpegs, FrameConfig(flow="dis"))) == expected


@pytest.mark.parametrize(("short_side", "bound"), [(256, 20), (128, 10)])
def test_quantization_range_scales_with_the_short_side(short_side, bound):
    field = np.zeros((2, short_side, 400), np.float32)
    field[0, 0, :5] = np.array([-2, -1, 0, 0.6, 1]) * bound
    assert flow.quantize_flow(field)[0, 0, :5].tolist() == [0, 0, 128, 204, 255]
