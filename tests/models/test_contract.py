"""What every registered model family must support. A new family is covered without a change to this file."""

import csv
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest
import torch

from kinoray import ClipDataset, Predictor, load_model
from kinoray.config.options import get_options
from kinoray.data.dataset import Dataset
from kinoray.models.registry import get_model_class, list_families
from kinoray.models.serialization import read_model, write_model
from kinoray.storage import StoragePath

# A family gets those of these options that it has. They keep the run short, and avoid downloads.
TINY_OPTIONS = {
    "epochs": 1,
    "steps_per_epoch": 2,
    "batch_size": 4,
    "precision": "fp32",
    "weights": "none",
    "arch": "test_resnet",
    "crop_size": 40,
    "height": 32,
    "width": 64,
    "val_clips": 4,
}


@dataclass(frozen=True)
class TrainedRun:
    family_name: str
    directory: Path
    dataset: Dataset
    video_id: str  # of a validation video
    video_path: Path
    summary: dict

    @property
    def is_classifier(self):
        return bool(self.dataset.manifest.classes)


@pytest.fixture(scope="module", params=list_families().values(), ids=lambda family: family.name)
def run(request, run_json, tmp_path_factory):
    family = request.param
    is_classifier = get_model_class(family).task.name == "classification"
    dataset = request.getfixturevalue("dataset" if is_classifier else "gaze_dataset")
    directory = tmp_path_factory.mktemp("run")
    options = get_options(family.default_config)
    arguments = [f"--{name}={value}" for name, value in TINY_OPTIONS.items() if name in options]
    summary = run_json(f"train {family.name}", "--data", dataset.directory.uri, "--out", directory, *arguments)
    video_id = dataset[int(dataset.get_split_indices("val")[0])].id
    return TrainedRun(family.name, directory, dataset, video_id, Path(dataset.manifest.source, video_id), summary)


@pytest.fixture(scope="module")
def evaluation(run, run_json, tmp_path_factory):
    """The results of `kinoray evaluate`, and its output directory."""
    directory = tmp_path_factory.mktemp("evaluation")
    arguments = ["--data", run.dataset.directory.uri, "--precision", "fp32", "--out", directory]
    return run_json("evaluate", run.directory, *arguments), directory


@pytest.fixture(scope="module")
def prediction(run, run_json, tmp_path_factory):
    arguments = ["--precision", "fp32", "--out", tmp_path_factory.mktemp("prediction")]
    return run_json("predict", run.directory, run.video_path, *arguments)[0]


@pytest.fixture(scope="module")
def inputs(run):
    """One validation sample, as a batch of one."""
    *tensors, _ = ClipDataset(run.dataset.directory.uri, "val", like=run.directory)[0]
    return [tensor[None] for tensor in tensors]


def test_training_reports_a_finite_validation_loss(run):
    assert 0 < run.summary["last"]["loss"] < float("inf")


def test_run_loads_as_its_family(run):
    assert load_model(run.directory).family.name == run.family_name


def test_evaluate_scores_every_validation_video(run, evaluation):
    results, _ = evaluation
    assert results["videos"] == len(run.dataset.get_split_indices("val"))


def test_predict_matches_evaluate(run, evaluation, prediction, run_json):
    results, directory = evaluation
    if run.is_classifier:
        with (directory / "scores.csv").open() as file:
            (row,) = (row for row in csv.DictReader(file) if row["video"] == run.video_id)
        expected = {name: float(row[name]) for name in run.dataset.manifest.classes}
        assert prediction["scores"] == pytest.approx(expected, abs=1e-5)
    else:
        (row,) = (row for row in results["per_video"] if row["video"] == run.video_id)
        scored = run_json("score", Path(prediction["maps"]).parent, run.dataset.directory.uri, "--split", "val")
        assert (scored["frames"], scored["cc"]) == (row["frames"], pytest.approx(row["cc"], abs=1e-4))


def test_predictor_matches_predict(run, prediction):
    predictor = Predictor(run.directory)
    if run.is_classifier:
        assert predictor.scores(run.video_path) == pytest.approx(prediction["scores"], abs=1e-5)
    else:
        expected = [read_grayscale(path) for path in sorted(Path(prediction["maps"]).glob("*.png"))]
        np.testing.assert_allclose(list(predictor.maps(run.video_path)), expected, atol=1)


def test_forward_accepts_the_input_names_of_the_spec(run, inputs):
    model = load_model(run.directory)
    named_inputs = dict(zip(model.get_input_spec().input_shapes, inputs, strict=True))
    assert torch.equal(model(**named_inputs), model(*inputs))


def test_model_directory_round_trips(run, inputs, tmp_path):
    model = load_model(run.directory)
    write_model(StoragePath.parse(tmp_path), model)
    assert (tmp_path / "config.json").read_text() == (run.directory / "best" / "config.json").read_text()
    assert torch.equal(read_model(StoragePath.parse(tmp_path))(*inputs), model(*inputs))


def test_parameter_groups_contain_each_trainable_parameter_once(run):
    model = load_model(run.directory)
    groups = model.get_parameter_groups(model.family.default_config)
    grouped = sorted(id(parameter) for group in groups for parameter in group.parameters)
    assert grouped == sorted(id(parameter) for parameter in model.parameters() if parameter.requires_grad)


def test_exported_model_matches_torch_on_real_frames(run, inputs, run_json, tmp_path):
    run_json("export", run.directory, "--out", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    feed = {node.name: tensor.numpy() for node, tensor in zip(session.get_inputs(), inputs, strict=True)}
    (actual,) = session.run(None, feed)
    expected = load_model(run.directory)(*inputs).detach().numpy()
    assert np.median(np.abs(actual - expected)) < 1e-4 * np.abs(expected).max()


def read_grayscale(path):
    return cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
