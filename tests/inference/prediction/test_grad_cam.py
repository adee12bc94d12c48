import numpy as np
import pytest
import torch

from kinoray import load_model
from kinoray.data.clip_spec import ClipSpec
from kinoray.inference.prediction.grad_cam import THUMBNAIL_LONG_SIDE, compute_grad_cam
from kinoray.models.serialization import write_model
from kinoray.models.tsm.config import TSMConfig
from kinoray.models.tsm.model import TSM
from kinoray.storage import StoragePath
from tests.support.media import read_image_file

ROW_HEIGHT = THUMBNAIL_LONG_SIDE + 30  # a row of square thumbnails and its caption
SUPPORTED_CLASS = 0
OPPOSED_CLASS = 1


@pytest.fixture(scope="module")
def brightness_model():
    """A model with positive weights and no biases: brightness raises one logit and lowers the other."""
    config = TSMConfig(arch="test_resnet", num_classes=2, num_segments=4, shift=False, mean=(0, 0, 0))
    model = TSM(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.abs_()
    model.head.weight[OPPOSED_CLASS] *= -1
    return model


@pytest.fixture(scope="module")
def clip_with_square():
    """A black clip with a white square at the top right of frame 2."""
    clip = torch.zeros(1, 4, 256, 256, 3, dtype=torch.uint8)
    clip[0, 2, 40:60, 190:210] = 255
    return clip


def test_heatmap_localizes_supporting_region(brightness_model, clip_with_square):
    heatmaps = compute_grad_cam(brightness_model, [clip_with_square], SUPPORTED_CLASS)
    frame_index, y, x = np.unravel_index(heatmaps.argmax(), heatmaps.shape)
    assert frame_index == 2
    assert y < 100
    assert x > 156
    assert not heatmaps[[0, 1, 3]].any()


def test_heatmap_is_zero_for_opposed_class(brightness_model, clip_with_square):
    assert not compute_grad_cam(brightness_model, [clip_with_square], OPPOSED_CLASS).any()


def test_explanation_has_row_of_frames_and_row_of_heatmaps(classifier_directory, video_path, predict, tmp_path):
    (result,) = predict(classifier_directory, video_path, "--explain", "--out", tmp_path)
    assert len(read_image_file(result["explanation"])) == 2 * ROW_HEIGHT


def test_dense_flow_model_with_ten_segments_wraps_onto_more_rows(
    trained_model_directory, video_path, predict, tmp_path
):
    config = TSMConfig(arch="test_resnet", num_classes=4, num_segments=10, modality="Flow", temporal_pool=True)
    spec = ClipSpec.from_crop_size(32, "Flow", "dense", 10)
    write_model(StoragePath.parse(tmp_path / "model"), TSM(config, spec, load_model(trained_model_directory).metadata))
    (result,) = predict(tmp_path / "model", video_path, "--explain", "--out", tmp_path / "predictions")
    assert len(read_image_file(result["explanation"])) == 4 * ROW_HEIGHT


def test_every_dataset_video_has_separate_explanation(trained_model_directory, dataset, predict, tmp_path):
    results = predict(trained_model_directory, dataset.directory.uri, "--explain", "--out", tmp_path)
    explanation_paths = {result["explanation"] for result in results}
    assert len(explanation_paths) == len(dataset)
    assert explanation_paths == {str(path) for path in tmp_path.rglob("*.png")}
