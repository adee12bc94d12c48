"""Datasets, models, runs, sweeps and MLflow stores written by kinoray 0.2.0 remain usable.

The README in tests/artifacts/format_v1 describes the fixtures. Tolerances allow for another CPU's kernels.
"""

import json
import os
import sqlite3
import tarfile
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import safetensors.numpy
import torch

from kinoray import Predictor, load_model
from kinoray.data.dataset import Dataset
from kinoray.tracking.store import create_client

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "artifacts/format_v1"
ORIGINAL_DIRECTORY = "/tmp/kinoray-format-v1"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
RUNS = EXPECTED["runs"]

# The tests run in another directory than 0.2.0 did, so the absolute paths under these keys differ.
PATH_KEYS = {"dataset", "source", "run", "sweep"}
MLFLOW_PATH_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}
# Predictions from a video file also depend on the rounding in FFmpeg's color conversion.
SCORE_TOLERANCE = 0.03

# These commands have no --out, so each finds its run only if the digest of its hyperparameters is unchanged.
COMMON_OPTIONS = "--data datasets/flow --arch test_resnet --crop-size 32 --batch-size 4 --precision fp32"
FROM_SCRATCH_OPTIONS = f"{COMMON_OPTIONS} --weights none --epochs 1 --warmup-epochs 0.1 --lr 0.05 --momentum 0"
TRAIN_COMMANDS = {
    "tsm": f"train tsm {FROM_SCRATCH_OPTIONS} --num-segments 4 --frozen-stages None --steps-per-epoch 150",
    "fusion": f"train fusion {FROM_SCRATCH_OPTIONS} --num-chunks 3 --steps-per-epoch 60 --fusion-lr 0.02",
    "interrupted": f"train tsm {COMMON_OPTIONS} --tune-from {RUNS['tsm']} --num-segments 4 --frozen-stages 3 "
    "--dropout 0 --epochs 2 --steps-per-epoch 6 --eval-freq 1",
}


def extract_archive(archive_path, directory):
    """Extract with exact modification times. tarfile alone rounds them to a float, which changes cache keys."""
    with tarfile.open(archive_path) as archive:
        archive.extractall(directory, filter="data")
        for member in archive:
            mtime_ns = int(Decimal(member.pax_headers.get("mtime", member.mtime)) * 10**9)
            os.utime(directory / member.name, ns=(mtime_ns, mtime_ns))


def relocate_mlflow_store(database_path, directory):
    """Rewrite the absolute artifact paths in MLflow's database, as a user who moved the store would have to."""
    with closing(sqlite3.connect(database_path, autocommit=True)) as database:
        for table, column in MLFLOW_PATH_COLUMNS.items():
            statement = f"UPDATE {table} SET {column} = replace({column}, ?, ?)"
            database.execute(statement, (ORIGINAL_DIRECTORY, str(directory)))


def assert_output_matches(actual, expected, tolerance=0.0, key_path="output"):
    """Compare JSON values recursively. `actual` may have keys that were added after 0.2.0."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), key_path
        for key in expected.keys() - PATH_KEYS:
            assert_output_matches(actual[key], expected[key], tolerance, f"{key_path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), key_path
        for index, expected_item in enumerate(expected):
            assert_output_matches(actual[index], expected_item, tolerance, f"{key_path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, abs=tolerance), key_path
    else:
        assert actual == expected, key_path


def get_modification_times(directory, pattern):
    modification_times = {path: path.stat().st_mtime_ns for path in Path(directory).rglob(pattern)}
    assert modification_times
    return modification_times


def create_random_clips(shape):
    """RandomState, unlike NumPy's newer generators, returns the same numbers in every release."""
    return torch.from_numpy(np.random.RandomState(0).randint(0, 256, shape).astype(np.uint8))


def read_latest_curves(run_directory):
    checkpoint_path = max(Path(run_directory, "checkpoints").glob("*.safetensors"))
    with safetensors.safe_open(checkpoint_path, "numpy") as checkpoint:
        return json.loads(checkpoint.metadata()["state"])["curves"]


@pytest.fixture(scope="module", autouse=True)
def project_directory(ray_cluster, tmp_path_factory):
    """Extract the fixtures, and make them the working directory and the MLflow store of this module's tests."""
    directory = tmp_path_factory.mktemp("format_v1")
    extract_archive(FIXTURE_DIRECTORY / "project.tar.xz", directory)
    relocate_mlflow_store(directory / "runs/mlflow.db", directory)
    tracking_uri = f"sqlite:///{directory}/runs/mlflow.db"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setenv("MLFLOW_TRACKING_URI", tracking_uri)
        import mlflow.db  # after ray_cluster has disabled MLflow's telemetry

        # MLflow rejects a database from an earlier release until `mlflow db upgrade` has migrated it.
        mlflow.db.commands.main(["upgrade", tracking_uri], standalone_mode=False)
        mlflow.set_tracking_uri(tracking_uri)
        yield directory
        mlflow.set_tracking_uri(None)


@pytest.fixture(scope="module")
def expected_arrays():
    with np.load(FIXTURE_DIRECTORY / "expected.npz") as arrays:
        return dict(arrays)


@pytest.mark.parametrize("name", EXPECTED["datasets"])
def test_inspect_output_is_unchanged(run_json, name):
    output = run_json("inspect", f"datasets/{name}")
    assert_output_matches(output, EXPECTED["datasets"][name]["inspect"])


@pytest.mark.parametrize(("name", "stream"), [("flow", "rgb"), ("flow", "flow"), ("spans", "rgb")])
def test_reader_returns_stored_images(name, stream):
    dataset = Dataset(f"datasets/{name}")
    shards = [pa.ipc.open_file(path).read_all() for path in Path(f"datasets/{name}/shards").glob(f"{stream}-*.arrow")]
    rows = pa.concat_tables(shards).to_pylist()
    assert len(dataset) == EXPECTED["datasets"][name]["preprocess"]["videos"]
    for video in dataset:
        video_rows = [row for row in rows if row["video"] == video.id]
        # A flow field has two images, and a sparse dataset stores only some frames.
        indices = range(len(video_rows)) if stream == "flow" else [row["frame"] for row in video_rows]
        images = video.read_images(stream, indices)
        assert video_rows
        assert [bytes(image) for image in images] == [row["data"] for row in video_rows]


@pytest.mark.parametrize("name", EXPECTED["datasets"])
def test_preprocess_decodes_nothing(run_json, name):
    shard_times = get_modification_times(f"datasets/{name}/shards", "*")
    run_json("preprocess", f"videos/{name}", "--out", f"datasets/{name}")
    assert get_modification_times(f"datasets/{name}/shards", "*") == shard_times


@pytest.mark.parametrize("name", EXPECTED["datasets"])
def test_preprocess_keeps_digest(run_json, name):
    output = run_json("preprocess", f"videos/{name}", "--out", f"datasets/{name}")
    assert_output_matches(output, EXPECTED["datasets"][name]["preprocess"])


@pytest.mark.parametrize("model_path", EXPECTED["input_shapes"])
def test_model_output_is_unchanged(expected_arrays, model_path):
    inputs = [create_random_clips(shape) for shape in EXPECTED["input_shapes"][model_path]]
    with torch.no_grad():
        output = load_model(model_path)(*inputs).numpy()
    expected = expected_arrays[f"forward/{model_path}"]
    assert output.shape == expected.shape
    # The mean tolerates the few pixels where rounding changes one of TASED-Net's pooling indices.
    assert np.abs(output - expected).mean() < 1e-3 * expected.std()


@pytest.mark.parametrize("family", EXPECTED["scores"])
def test_predicted_scores_are_unchanged(family):
    predictor = Predictor(RUNS[family])
    scores = {video: predictor.scores(video) for video in EXPECTED["scores"][family]}
    assert_output_matches(scores, EXPECTED["scores"][family], SCORE_TOLERANCE)


def test_predicted_saliency_maps_are_unchanged(expected_arrays):
    maps = np.array(list(Predictor("models/tased").maps("videos/gaze/val/2.mp4")), float)
    expected = expected_arrays["saliency_maps"]
    assert maps.shape == expected.shape
    assert np.abs(maps - expected).mean() < 2  # the maps of two different frames differ by about 7


@pytest.mark.parametrize(
    ("family", "model_path", "dataset_name"),
    [("tsm", RUNS["tsm"], "flow"), ("fusion", RUNS["fusion"], "flow"), ("saliency", "models/tased", "gaze")],
)
def test_evaluate_output_is_unchanged(run_json, family, model_path, dataset_name):
    output = run_json("evaluate", model_path, "--data", f"datasets/{dataset_name}", "--precision", "fp32")
    assert_output_matches(output, EXPECTED["evaluate"][family], tolerance=0.02)


@pytest.mark.parametrize("family", ["tsm", "fusion"])
def test_finished_run_is_not_trained_again(run_json, family):
    weight_times = get_modification_times(RUNS[family], "*.safetensors")
    summary = run_json(TRAIN_COMMANDS[family])
    assert_output_matches(summary, EXPECTED["train"][family])
    assert get_modification_times(RUNS[family], "*.safetensors") == weight_times


@pytest.mark.parametrize("family", ["tsm", "fusion"])
def test_finished_run_gains_complete_fingerprints(run_json, family):
    run_json(TRAIN_COMMANDS[family])
    assert load_model(RUNS[family]).metadata.training_videos.is_complete


@pytest.fixture(scope="module")
def interrupted_curves(project_directory):
    return read_latest_curves(RUNS["interrupted"])


@pytest.fixture(scope="module")
def resumed_summary(run_json, interrupted_curves):
    """Depends on `interrupted_curves`, so that those are read before the run continues."""
    return run_json(TRAIN_COMMANDS["interrupted"])


def test_interrupted_run_resumes_from_its_checkpoint(interrupted_curves, resumed_summary):
    """A restart from step 0 would reach the same weights, but would measure another throughput in epoch 1."""
    curves = read_latest_curves(RUNS["interrupted"])
    assert "clips_per_second" in interrupted_curves[0]
    assert len(curves) > len(interrupted_curves)
    assert curves[: len(interrupted_curves)] == interrupted_curves


def test_resumed_run_reaches_same_weights(resumed_summary, expected_arrays):
    weights = safetensors.numpy.load_file(f"{RUNS['interrupted']}/last/model.safetensors")
    float_weights = {name: tensor for name, tensor in weights.items() if tensor.dtype == np.float32}
    expected_keys = {key for key in expected_arrays if key.startswith("resumed/")}
    assert {f"resumed/{name}" for name in float_weights} == expected_keys
    for name, tensor in float_weights.items():
        expected = expected_arrays[f"resumed/{name}"]
        np.testing.assert_allclose(tensor.flat[: len(expected)], expected, rtol=1e-3, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("which", ["best", "last"])
def test_resumed_run_gains_fingerprints(resumed_summary, which):
    training_videos = load_model(f"{RUNS['interrupted']}/{which}").metadata.training_videos
    assert len(training_videos.fingerprints) == len(Dataset("datasets/flow").get_split_indices("train"))


def test_resumed_run_continues_its_mlflow_run(resumed_summary):
    run_id = resumed_summary["mlflow_run"]
    assert run_id == EXPECTED["train"]["interrupted"]["mlflow_run"]
    assert [metric.step for metric in create_client().get_metric_history(run_id, "val/loss")] == [24, 48]


def test_finished_sweep_runs_no_trial(run_json):
    log_times = get_modification_times(RUNS["sweep"], "lr=*.log")
    assert_output_matches(run_json("sweep", "study.yaml"), EXPECTED["sweep"])
    assert get_modification_times(RUNS["sweep"], "lr=*.log") == log_times


def test_extended_sweep_runs_only_new_trial(run_json, tmp_path):
    extended_file = tmp_path / "study.yaml"
    extended_file.write_text(Path("study.yaml").read_text().replace("[0.01, 0.02]", "[0.01, 0.02, 0.03]"))
    output = run_json("sweep", extended_file)
    *old_trials, new_trial = output["trials"]
    assert output["mlflow_run"] == EXPECTED["sweep"]["mlflow_run"]
    assert_output_matches(old_trials, EXPECTED["sweep"]["trials"])
    assert (new_trial["name"], new_trial["error"], new_trial["last"]["epoch"]) == ("lr=0.03", None, 1)


MODEL_URIS = [
    pytest.param("tsm", f"runs:/{EXPECTED['train']['tsm']['mlflow_run']}/model", id="tsm"),
    pytest.param("fusion", f"runs:/{EXPECTED['train']['fusion']['mlflow_run']}/model", id="fusion"),
    pytest.param("tsm", "models:/directions/1", id="registered"),
]


@pytest.mark.parametrize(("family", "model_uri"), MODEL_URIS)
def test_logged_model_loads_through_pyfunc(family, model_uri):
    import mlflow.pyfunc

    expected = EXPECTED["scores"][family]
    model = mlflow.pyfunc.load_model(model_uri)
    table = model.predict({"video": list(expected)})
    assert model.metadata.flavors["python_function"]["loader_module"] == "training.pyfunc"
    assert_output_matches(list(table["scores"]), list(expected.values()), SCORE_TOLERANCE)


@pytest.mark.parametrize(("family", "model_uri"), MODEL_URIS)
def test_logged_model_loads_from_mlflow_uri(family, model_uri):
    expected_weights = load_model(RUNS[family]).state_dict()
    torch.testing.assert_close(load_model(model_uri).state_dict(), expected_weights, rtol=0, atol=0)
