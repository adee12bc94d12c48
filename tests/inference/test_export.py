"""Exported ONNX files, run by ONNX Runtime on inputs that the export's verification did not use."""

import json
import re
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from kinoray import load_model
from kinoray.data import chunk_spec, clip_spec
from kinoray.models.base import ModelMetadata
from kinoray.models.serialization import write_model
from kinoray.models.tased.config import TASEDConfig
from kinoray.models.tased.model import TASED
from kinoray.models.tsm import layers
from kinoray.models.tsm.config import TSMConfig
from kinoray.models.tsm.model import TSM
from kinoray.storage import StoragePath
from tests.support.models import calibrate_model, create_two_stream_model
from tests.support.shell import REPOSITORY_ROOT


def create_clips(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(5))


def run_onnx(path, **inputs):
    """Return the only output of the ONNX file at `path` for the tensors `inputs`."""
    (output,) = onnxruntime.InferenceSession(path).run(None, {name: value.numpy() for name, value in inputs.items()})
    return output


@pytest.fixture
def export(run_json, tmp_path):
    """Save a model, run `kinoray export` on it, and return the path of the ONNX file."""

    def run(model, *options):
        write_model(StoragePath.parse(tmp_path / "model"), model)
        run_json("export", tmp_path / "model", "--out", tmp_path / "model.onnx", *options)
        return tmp_path / "model.onnx"

    return run


@pytest.fixture(scope="module")
def exported_tsm(trained_model_directory, run_json, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    with pytest.MonkeyPatch.context() as patch:
        # torch's own `save` would now move the weights to a second file, as it does for large models.
        patch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 0)
        result = run_json("export", trained_model_directory, "--out", path)
    return SimpleNamespace(path=path, result=result)


def test_tsm_matches_torch(exported_tsm, trained_model_directory):
    model = load_model(trained_model_directory).requires_grad_(False)
    clips = create_clips(5, 4, 32, 32, 3)
    expected = model(clips)
    assert (model(clips.flip(1)) - expected).abs().max() > 1e-3  # an error in the temporal shift would be visible
    np.testing.assert_allclose(run_onnx(exported_tsm.path, clips=clips), expected, atol=1e-4)


def test_json_output_describes_file_and_graph(exported_tsm):
    assert exported_tsm.result == {
        "file": str(exported_tsm.path),
        "size_bytes": exported_tsm.path.stat().st_size,
        "inputs": [{"name": "clips", "type": "uint8", "shape": ["batch", 4, 32, 32, 3]}],
        "outputs": [{"name": "logits", "type": "float", "shape": ["batch", 4]}],
        "difference": pytest.approx(0, abs=1e-4),
    }


def test_metadata_has_class_names(exported_tsm):
    metadata = onnxruntime.InferenceSession(exported_tsm.path).get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == ["down", "left", "right", "up"]


def test_graph_has_no_scatter_operators(exported_tsm):
    assert not [node.op_type for node in onnx.load(exported_tsm.path).graph.node if "Scatter" in node.op_type]


def test_export_is_single_file(exported_tsm):
    assert list(exported_tsm.path.parent.iterdir()) == [exported_tsm.path]


def test_file_contains_no_local_paths(exported_tsm):
    assert str(REPOSITORY_ROOT).encode() not in exported_tsm.path.read_bytes()


def test_failed_verification_leaves_no_file(trained_model_directory, run_user_error, tmp_path, monkeypatch):
    shift_by_padding = layers._shift_by_padding

    def shift_in_reverse(features, num_segments, fold, frame_offsets):
        return shift_by_padding(features, num_segments, fold, frame_offsets[::-1])

    monkeypatch.setattr(layers, "_shift_by_padding", shift_in_reverse)
    assert "failed verification" in run_user_error("export", trained_model_directory, "--out", tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("filename", "options", "message"),
    [("model", [], "ends in .onnx"), ("model.onnx", ["--whole-clips"], "--whole-clips applies only to online models")],
)
def test_invalid_options_are_rejected(filename, options, message, trained_model_directory, run_user_error, tmp_path):
    assert message in run_user_error("export", trained_model_directory, "--out", tmp_path / filename, *options)
    assert not list(tmp_path.iterdir())


def test_documented_streaming_example_matches_torch(online_model_directory, run_json, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_json("export", online_model_directory, "--out", "model.onnx")
    example = re.findall(r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs/models.md").read_text(), re.DOTALL)[0]
    clips = create_clips(1, 4, 32, 32, 3)
    frame_logits = []

    def record_logits(*_):
        frame_logits.append(namespace["logits"])

    namespace = {"camera": clips[0].numpy(), "print": record_logits}  # the example prints once for each frame
    exec(example, namespace)
    expected = load_model(online_model_directory)(clips).detach()
    np.testing.assert_allclose(np.mean(frame_logits, axis=0), expected, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"fusion": "bilinear", "over_time": "3d-pool"}, marks=pytest.mark.slow),
        pytest.param(
            {"fusion": "average", "fuse_at": (), "over_time": "2d-pool", "multi_label": True}, marks=pytest.mark.slow
        ),
        pytest.param({"fusion": "max", "fuse_at": ("relu3", "fc8"), "over_time": "2d-pool"}, marks=pytest.mark.slow),
        pytest.param(
            {"spatial": None, "fusion": "average", "fuse_at": (), "over_time": "2d-pool"}, marks=pytest.mark.slow
        ),
        pytest.param({"spatial": "vgg16", "temporal": "vggm", "crop_size": 96}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_two_stream_matches_torch_at_another_frame_size(options, export):
    model = create_two_stream_model(**options)
    spec = model.get_input_spec()
    inputs = {
        stream: create_clips(4, 3, 2 * spec.short_side + 3, spec.short_side, chunk_spec.CHANNEL_COUNTS[stream])
        for stream in spec.streams
    }
    expected = model(*inputs.values()).detach()
    np.testing.assert_allclose(run_onnx(export(model), **inputs), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "export_options"),
    [
        ({"non_local": True, "temporal_pool": True, "shift_place": "block"}, []),
        ({"arch": "mobilenetv2_050", "modality": "RGBDiff"}, []),
        ({"online": True, "modality": "Flow"}, ["--whole-clips"]),
    ],
    ids=str,
)
def test_tsm_variant_matches_torch(options, export_options, export):
    config = TSMConfig(**{"arch": "test_resnet", "num_classes": 2, "num_segments": 4} | options)
    spec = clip_spec.ClipSpec.from_crop_size(64, config.modality, "sparse", 4)
    clips = create_clips(4, *spec.clip_shape)
    model = calibrate_model(TSM(config, spec, ModelMetadata(classes=["a", "b"])), clips)
    actual = run_onnx(export(model, *export_options), clips=clips)
    np.testing.assert_allclose(actual, model(clips).detach(), atol=1e-4, rtol=1e-3)


@pytest.mark.slow  # The contract test also exports a saliency model.
@pytest.mark.parametrize(
    "options", [{"num_frames": 8}, {"num_frames": 32, "upsampling": "tri", "decoder": "late"}], ids=str
)
def test_saliency_model_matches_torch(options, export):
    clips = create_clips(4, options["num_frames"], 32, 64, 3)
    model = calibrate_model(TASED(TASEDConfig(height=32, width=64, **options)), clips)
    expected = model(clips).detach().numpy()
    assert expected.std() > 1e-3  # constant maps would match trivially
    assert np.median(np.abs(run_onnx(export(model), clips=clips) - expected)) < 1e-5
