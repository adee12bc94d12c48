"""`kinoray import`, and the outputs of imported models against those of the published code."""

import json
import runpy
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from kinoray import load_model
from tests.support.training import create_job, make_saliency_config


@dataclass(frozen=True)
class ImportedReference:
    """A checkpoint with synthetic weights in a published format, after `kinoray import`."""

    description: dict  # with the "parameters" count and the "expected" output of the published code
    checkpoint_path: Path
    printed_options: dict
    model: torch.nn.Module
    clips: torch.Tensor


@pytest.fixture(scope="module")
def reference(request, real_data_directory, run_json, tmp_path_factory):
    """Imports the reference network whose name is the test's parameter."""
    reference_directory = real_data_directory.parent / "reference"
    description_path = reference_directory / f"networks/{request.param}.json"
    if not description_path.exists():
        pytest.skip("there is no directory `reference` next to KINORAY_TEST_DATA")
    description = json.loads(description_path.read_text())
    generators = runpy.run_path(str(reference_directory / "synthetic.py"))

    checkpoint = {key: torch.from_numpy(array) for key, array in generators["state_dict"](description).items()}
    if description["wrapper"]:
        checkpoint = {**description["wrapper"], "state_dict": checkpoint}
    directory = tmp_path_factory.mktemp("reference")
    checkpoint_path = directory / description["file_name"]
    torch.save(checkpoint, checkpoint_path)

    printed_options = run_json("import", checkpoint_path, "--out", directory / "model")
    model = load_model(directory / "model").requires_grad_(False)
    clips = torch.from_numpy(generators["frames"](description))
    yield ImportedReference(description, checkpoint_path, printed_options, model, clips)
    shutil.rmtree(directory)


@pytest.mark.parametrize(
    "reference",
    ["tsm_resnet50", "tsm_resnet50_flow", "tsm_resnet50_nonlocal", "tsm_resnet101", "tsm_mobilenetv2"],
    indirect=True,
)
class TestPublishedTSM:
    def test_parameter_count_matches(self, reference):
        assert reference.printed_options["parameters"] == reference.description["parameters"]

    def test_sampling_is_inferred_from_the_file_name(self, reference):
        expected = "dense" if "_dense" in reference.checkpoint_path.name else "sparse"
        assert reference.model.get_input_spec().sampling == expected

    def test_logits_match(self, reference):
        expected = reference.description["expected"]
        tolerance = 1e-4 * np.abs(expected).max()
        np.testing.assert_allclose(reference.model(reference.clips), expected, rtol=0, atol=tolerance)


def assert_map_matches(saliency_map, reference):
    error = np.abs(saliency_map[4::8, 4::8].numpy() - reference.description["expected"])
    assert np.median(error) < 1e-5
    assert error.mean() < 2e-3


@pytest.mark.parametrize("reference", ["tased_v2"], indirect=True)
class TestPublishedTASED:
    def test_parameter_count_matches(self, reference):
        assert reference.printed_options["parameters"] == reference.description["parameters"]

    def test_saliency_map_matches(self, reference):
        assert_map_matches(reference.model(reference.clips)[0], reference)

    def test_sliding_window_saliency_map_matches(self, reference):
        predictor = reference.model.optimize_for_inference().create_window_predictor()
        window = [predictor.prepare_frame(frame) for frame in reference.clips[0]]
        assert_map_matches(predictor.predict_window(window), reference)

    def test_checkpoint_is_fine_tuned_without_importing(self, reference, gaze_dataset, tmp_path):
        config = make_saliency_config(gaze_dataset, tmp_path, num_frames=32, tune_from=str(reference.checkpoint_path))
        assert torch.equal(create_job(config).model.head.weight, reference.model.head.weight)


def test_classifier_option_is_rejected_for_a_saliency_checkpoint(run_user_error, tmp_path):
    torch.save({"convtsp1.0.weight": torch.zeros(1)}, tmp_path / "a.pt")
    stderr = run_user_error("import", tmp_path / "a.pt", "--out", tmp_path / "model", "--online")
    assert "--online applies only to classifier checkpoints" in stderr


def test_backbone_checkpoint_is_rejected(run_user_error, tmp_path):
    torch.save({"features.0.weight": torch.zeros(1)}, tmp_path / "a.pt")
    assert "as --weights" in run_user_error("import", tmp_path / "a.pt", "--out", tmp_path / "model")


def test_nonempty_output_directory_is_rejected(run_user_error, tmp_path):
    torch.save({}, tmp_path / "a.pt")
    assert "is not empty" in run_user_error("import", tmp_path / "a.pt", "--out", tmp_path)
