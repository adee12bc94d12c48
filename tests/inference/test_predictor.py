import re
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from kinoray import Predictor, load_model
from kinoray.errors import UserError
from kinoray.video.synthetic import write_video
from tests.support.media import make_texture
from tests.support.shell import REPOSITORY_ROOT


@pytest.fixture(scope="module")
def classifier(trained_model_directory):
    return Predictor(trained_model_directory)


def test_head_layers_map_embeddings_to_scores(classifier_directory, video_path):
    predictor = Predictor(classifier_directory, "cpu")
    embeddings = torch.from_numpy(predictor.embeddings(video_path))
    layers = load_model(classifier_directory).get_head_layers()
    layer_logits = []
    for layer, features in zip(layers, embeddings.chunk(len(layers), dim=1), strict=True):
        layer_input = features if isinstance(layer, nn.Linear) else features[..., None, None]
        layer_logits.append(layer(layer_input).flatten())
    probabilities = torch.stack(layer_logits).mean(0).softmax(0)
    assert probabilities.tolist() == pytest.approx(list(predictor.scores(video_path).values()), abs=1e-5)


def test_unreadable_video_raises_user_error(classifier, tmp_path):
    (tmp_path / "corrupt.mp4").write_text("not a video")
    with pytest.raises(UserError, match="Cannot read"):
        classifier.scores(tmp_path / "corrupt.mp4")


def test_directory_of_videos_raises_user_error(classifier, video_directory):
    with pytest.raises(UserError, match="is not a single video"):
        classifier.scores(video_directory)


def test_window_out_of_range_raises_user_error(classifier, video_path):
    with pytest.raises(UserError, match="window_seconds must be between"):
        classifier.timeline(video_path, window_seconds=0)


def test_classifier_has_no_maps(classifier, video_path):
    with pytest.raises(UserError, match="a saliency model is required"):
        next(classifier.maps(video_path))


def test_saliency_model_has_no_scores(saliency_model_directory, video_path):
    with pytest.raises(UserError, match="a classifier is required"):
        Predictor(saliency_model_directory).scores(video_path)


def test_examples_in_python_docs_run(
    trained_model_directory, online_model_directory, saliency_model_directory, dataset, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    Path("runs/first").symlink_to(trained_model_directory)
    Path("runs/online").symlink_to(online_model_directory)
    Path("runs/gaze").symlink_to(saliency_model_directory)
    shutil.copytree(dataset.directory.uri, "data/shards")
    write_video(tmp_path / "clip.mp4", [make_texture(40, 64)] * 10)

    namespace = {}
    for example in re.findall(r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs/python.md").read_text(), re.DOTALL):
        exec(example, namespace)

    stdout = capsys.readouterr().out
    assert stdout.count("(40, 64)") == 10  # a map for each frame
    assert stdout.count("torch.Size([4, 4, 64, 64, 3])") == 4  # the batches of 16 training videos
    assert sum(namespace["scores"].values()) == pytest.approx(1)
    assert len(namespace["step_logits"]) == 4
