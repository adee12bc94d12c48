import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch

from kinoray import ClipDataset
from kinoray.errors import UserError
from kinoray.models.location import TRAINING_VIDEOS_FILE
from kinoray.models.serialization import write_model
from kinoray.storage import StoragePath
from tests.support.datasets import preprocess
from tests.support.predictions import copy_model_with_renamed_classes
from tests.support.training import create_job, make_tsm_config, read_weights, train_locally

# A spreadsheet would read this as a formula, matplotlib as math, and rich as markup.
SPECIAL_CLASS_NAME = "=up $x_$ [b]"


@pytest.fixture(scope="module")
def evaluate_matrix(dataset, evaluate_probabilities):
    """Evaluate on `dataset`, and return the probabilities as (videos, classes)."""

    def run(*arguments):
        return np.array(list(evaluate_probabilities(*arguments, "--data", dataset.directory.uri).values()))

    return run


@pytest.fixture(scope="module")
def default_probabilities(trained_model_directory, evaluate_matrix):
    return evaluate_matrix(trained_model_directory)


@pytest.fixture(scope="module")
def ten_crop_probabilities(trained_model_directory, evaluate_matrix):
    return evaluate_matrix(trained_model_directory, "--test_crops", 10)


@pytest.fixture(scope="module")
def flow_model_directory(dataset, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("flow")
    train_locally(make_tsm_config(dataset, run_directory, modality="Flow", lr=0.05, flip_pairs=("left", "right")))
    return run_directory / "last"


def test_each_test_protocol_gives_different_scores(
    trained_model_directory, evaluate_matrix, default_probabilities, ten_crop_probabilities
):
    matrices = [default_probabilities, ten_crop_probabilities]
    for options in (["--twice_sample"], ["--dense_sample"], ["--full_res"], ["--test_crops", 5]):
        matrices.append(evaluate_matrix(trained_model_directory, *options))
    assert len({matrix.round(6).tobytes() for matrix in matrices}) == len(matrices)


def test_worker_count_does_not_change_scores(trained_model_directory, evaluate_matrix, ten_crop_probabilities):
    distributed = evaluate_matrix(trained_model_directory, "--test_crops", 10, "--num-workers", 2)
    np.testing.assert_allclose(distributed, ten_crop_probabilities, atol=1e-6)


def test_ensemble_takes_weighted_mean_of_logits(
    trained_model_directory, flow_model_directory, evaluate_matrix, default_probabilities
):
    geometric_mean = default_probabilities**0.25 * evaluate_matrix(flow_model_directory) ** 0.75
    expected = geometric_mean / geometric_mean.sum(axis=1, keepdims=True)
    actual = evaluate_matrix(trained_model_directory, flow_model_directory, "--coeff", "1,3")
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.fixture(scope="module")
def class_subset(trained_model_directory, video_directory, evaluate, tmp_path_factory):
    """An evaluation on a dataset that has only the model's last class, which is renamed to `SPECIAL_CLASS_NAME`."""
    directory = tmp_path_factory.mktemp("class_subset")
    model = copy_model_with_renamed_classes(trained_model_directory, directory / "model", {"up": SPECIAL_CLASS_NAME})
    shutil.copytree(video_directory / "val/up", directory / "videos/val" / SPECIAL_CLASS_NAME)
    dataset = preprocess(directory / "videos", directory / "shards")
    results = evaluate(model, "--data", dataset.directory.uri, "--out", directory / "results")
    return SimpleNamespace(model=model, dataset=dataset, results=results, output_directory=directory / "results")


def test_classes_are_matched_by_name(class_subset, trained_model_directory, dataset, evaluate):
    full_results = evaluate(trained_model_directory, "--data", dataset.directory.uri)
    assert class_subset.results["confusion"][3] == full_results["confusion"][3]
    assert [row["videos"] for row in class_subset.results["classes"]] == [0, 0, 0, 1]


def test_clip_dataset_matches_classes_by_name(class_subset):
    _, target = ClipDataset(class_subset.dataset.directory.uri, "val", like=class_subset.model)[0]
    assert target == 3


@pytest.mark.parametrize("filename", ["scores.csv", "classes.csv", "confusion.csv", "review.csv", "thresholds.csv"])
def test_tables_escape_class_names_that_look_like_formulas(class_subset, filename):
    table = (class_subset.output_directory / filename).read_text()
    assert "'=up" in table
    assert ",=up" not in table


@pytest.fixture(scope="module")
def second_fold(ray_cluster, video_directory, tmp_path_factory):
    """A dataset in which fold N validates on the videos 00N.mp4, and a model trained on fold 2."""
    directory = tmp_path_factory.mktemp("folds")
    (directory / "lists").mkdir()
    for fold in (1, 2):
        for split, video_numbers in {"train": {0, 1, 2, 3} - {fold}, "test": {fold}}.items():
            lines = [f"{class_name}/00{number}.mp4" for class_name in ("up", "down") for number in video_numbers]
            (directory / f"lists/{split}list0{fold}.txt").write_text("\n".join(lines))
    dataset = preprocess(video_directory / "train", directory / "shards", labels=str(directory / "lists"))
    train_locally(make_tsm_config(dataset, directory / "run", fold=2, epochs=1))
    return SimpleNamespace(model=directory / "run/last", data=dataset.directory.uri)


def test_default_fold_is_training_fold(second_fold, evaluate_probabilities):
    probabilities = evaluate_probabilities(second_fold.model, "--data", second_fold.data)
    assert list(probabilities) == ["down/002.mp4", "up/002.mp4"]


def test_other_fold_is_rejected_if_it_has_only_training_videos(second_fold, run_user_error):
    assert "No video is left" in run_user_error("evaluate", second_fold.model, "--data", second_fold.data, "--fold", 1)


def test_other_fold_warns_of_leakage_without_fingerprints(second_fold, evaluate, capsys, tmp_path):
    model = shutil.copytree(second_fold.model, tmp_path / "model", ignore=shutil.ignore_patterns(TRAINING_VIDEOS_FILE))
    evaluate(model, "--data", second_fold.data, "--fold", 1)
    stderr = capsys.readouterr().err
    assert "Evaluating fold 1 with a model that was trained on fold 2" in stderr
    assert "has no fingerprints" in stderr


@pytest.mark.parametrize(
    ("model_name", "split", "expected"),
    [("", "val", True), ("best", "val", True), ("last", "val", False), ("best", "train", False)],
)
def test_split_that_selected_the_checkpoint_is_labeled(
    trained_model_directory, dataset, evaluate, model_name, split, expected
):
    model = Path(trained_model_directory).parent / model_name
    results = evaluate(model, "--data", dataset.directory.uri, "--split", split)
    assert results["is_selection_split"] == expected
    assert any("selected on this split" in note for note in results["notes"]) == expected


def test_selection_split_is_recognized_for_a_copied_model(trained_model_directory, dataset, evaluate, tmp_path):
    model = shutil.copytree(Path(trained_model_directory).with_name("best"), tmp_path / "model")
    assert evaluate(model, "--data", dataset.directory.uri)["is_selection_split"]


def test_other_dataset_is_not_the_selection_split(class_subset):
    assert not class_subset.results["is_selection_split"]


def test_non_finite_logits_are_rejected(trained_model_directory, dataset, run_user_error, tmp_path):
    model = shutil.copytree(trained_model_directory, tmp_path / "model")
    weights = read_weights(tmp_path, "model")
    weights["head.bias"] = weights["head.bias"] * np.nan
    safetensors.torch.save_file(weights, tmp_path / "weights")
    (tmp_path / "weights").replace(model / "model.safetensors")
    assert "are not finite" in run_user_error("evaluate", model, "--data", dataset.directory.uri)


def test_clip_dataset_defaults_to_training_fold(second_fold):
    clips = {fold: ClipDataset(second_fold.data, "val", like=second_fold.model, fold=fold)[0][0] for fold in (None, 2)}
    assert np.array_equal(clips[None], clips[2])
    with pytest.raises(UserError, match="No video is left"):
        ClipDataset(second_fold.data, "val", like=second_fold.model, fold=1)


@pytest.mark.parametrize(("flow_method", "message"), [("none", "--flow dis"), ("tvl1", "trained on dis flow")])
def test_dataset_without_matching_flow_is_rejected(
    flow_method, message, flow_model_directory, video_directory, run_user_error, tmp_path
):
    preprocess(video_directory / "val", tmp_path, flow=flow_method)
    assert message in run_user_error("evaluate", flow_model_directory, "--data", tmp_path, "--split", "train")


@pytest.mark.parametrize(
    ("model_fixture", "options", "message"),
    [
        ("trained_model_directory", ["--split", "test"], "no labeled videos in the test split"),
        ("trained_model_directory", ["--coeff", 1, 2], "--coeff takes 1 weight"),
        ("trained_model_directory", ["--coeff", 0], "not all zero"),
        ("trained_model_directory", ["--coeff", "equal"], "--coeff takes numbers, not equal"),
        ("trained_model_directory", ["--test-clips", 2], "--test-clips does not apply to tsm models"),
        ("trained_model_directory", ["--stride", 2], "--stride applies only to saliency models"),
        ("two_stream_model_directory", ["--full-res"], "--full-res does not apply to fusion models"),
        ("flow_model_directory", ["--test-crops", 10], "a horizontal flip changes the label"),
    ],
)
def test_invalid_options_are_rejected(request, model_fixture, options, message, dataset, run_user_error):
    model = request.getfixturevalue(model_fixture)
    assert message in run_user_error("evaluate", model, "--data", dataset.directory.uri, *options)


def test_ensemble_with_different_classes_is_rejected(class_subset, trained_model_directory, dataset, run_user_error):
    stderr = run_user_error("evaluate", trained_model_directory, class_subset.model, "--data", dataset.directory.uri)
    assert "must have the same classes" in stderr


def test_full_res_is_rejected_for_fixed_size_backbone(dataset, run_user_error, tmp_path):
    config = make_tsm_config(dataset, tmp_path / "run", arch="test_vit", shift=False, crop_size=160)
    write_model(StoragePath.parse(tmp_path / "model"), create_job(config).model)
    stderr = run_user_error("evaluate", tmp_path / "model", "--data", dataset.directory.uri, "--full-res")
    assert "accepts only one size" in stderr
