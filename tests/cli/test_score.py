"""`kinoray score`, on directories of saliency maps."""

import csv
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from kinoray.annotations.gaze import render_saliency_map
from kinoray.cli.main import main
from tests.support.media import write_images

BENCHMARK_TOLERANCES = {"nss": 1e-4, "cc": 1e-4, "sim": 1e-4, "kld": 1e-4, "auc_judd": 2e-3}


@pytest.fixture
def reference(real_data_directory):
    """Predictions for one UCF Sports video, and the benchmark code's scores for each of its frames."""
    directory = real_data_directory.parent / "reference/saliency"
    if not directory.exists():
        pytest.skip("there is no directory `reference` beside KINORAY_TEST_DATA")
    rows = list(csv.DictReader((directory / "scores.csv").read_text().splitlines()))
    return SimpleNamespace(predictions=directory / "predictions", rows=rows)


def test_frame_scores_match_the_benchmark(reference, real_data_directory, run_json, tmp_path):
    video = real_data_directory / "ucf_sports/Diving-Side-001"
    for row in reference.rows:  # Each frame becomes a video, so that it is scored separately.
        frame = row["frame"]
        sources = {
            tmp_path / "predicted" / frame: reference.predictions / video.name,
            tmp_path / "ground_truth" / frame / "maps": video / "maps",
            tmp_path / "ground_truth" / frame / "fixation": video / "fixation",
        }
        for destination, source in sources.items():
            destination.mkdir(parents=True)
            shutil.copy(source / f"{frame}.png", destination)
    results = run_json("score", tmp_path / "predicted", tmp_path / "ground_truth")["per_video"]
    for name, tolerance in BENCHMARK_TOLERANCES.items():
        expected = [float(row[name]) for row in reference.rows]
        assert [result[name] for result in results] == pytest.approx(expected, abs=tolerance), name


def test_mean_scores_match_the_benchmark(reference, real_data_directory, run_json):
    result = run_json("score", reference.predictions, real_data_directory / "ucf_sports")
    for name, tolerance in BENCHMARK_TOLERANCES.items():
        assert result[name] == pytest.approx(np.mean([float(row[name]) for row in reference.rows]), abs=tolerance), name


@pytest.fixture
def maps(tmp_path):
    """Predictions at half size: a wrong one for a video of 1 frame, and exact ones for a video of 20 frames."""
    rng = np.random.default_rng(0)
    predicted = tmp_path / "predicted"
    ground_truth = tmp_path / "ground_truth"
    for name, frame_count, step in (("1", 1, -2), ("2", 20, 2)):  # A negative step also mirrors the map.
        targets = [render_saliency_map(rng.integers(8, 24, (1, 2)), (64, 48), 4) for _ in range(frame_count)]
        write_images(ground_truth / f"000{name}/maps", targets)
        write_images(ground_truth / f"000{name}/fixation", [(target == 255) * np.uint8(255) for target in targets])
        write_images(predicted / f"00{name}", [target[::step, ::step] for target in targets])
    return SimpleNamespace(predicted=predicted, ground_truth=ground_truth)


@pytest.fixture
def score(maps, run_json):
    """Return a function that scores all of `maps`."""
    return lambda *arguments: run_json("score", maps.predicted, maps.ground_truth, *arguments)


def test_exact_predictions_outscore_wrong_ones_and_the_center_prior(score):
    result = score()
    wrong, exact = result["per_video"]
    assert wrong["cc"] < 0
    assert exact["cc"] > 0.98
    assert exact["auc_shuffled"] > 0.85
    assert result["centre_gaussian"]["cc"] < 0.3


def test_mean_is_over_all_frames_with_fixations(maps, score):
    write_images(maps.ground_truth / "0002/fixation", [np.zeros((48, 64), np.uint8)], first_index=7)
    result = score()
    wrong, exact = result["per_video"]
    assert (result["frames"], result["frames_without_fixations"], exact["frames"]) == (20, 1, 19)
    assert result["cc"] == pytest.approx((wrong["cc"] + 19 * exact["cc"]) / 20)


def test_intervals_are_printed_below_the_means(maps, score, capsys):
    low, high = score()["kld_ci"]
    main(["score", str(maps.predicted), str(maps.ground_truth)])
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("  95%")]
    assert [(row[1], row[-1]) for row in rows] == [("low", f"{low:.3f}"), ("high", f"{high:.3f}")]


def test_out_writes_a_table_and_does_not_change_the_result(score, tmp_path):
    assert score("--out", tmp_path / "results") == score()
    assert "video,frames,nss" in (tmp_path / "results/videos.csv").read_text()


def test_seed_changes_the_shuffled_auc(score):
    assert score("--seed", 1)["auc_shuffled"] != score()["auc_shuffled"]


def test_maps_without_fixations_get_only_distribution_metrics(maps, run_json):
    result = run_json("score", maps.predicted / "002", maps.ground_truth / "0002/maps")
    assert (result["frames"], result["nss"]) == (20, None)
    assert result["cc"] > 0.98


def test_constant_prediction_is_counted_and_excluded_from_the_mean(maps, score):
    write_images(maps.predicted / "001", [np.full((24, 32), 9, np.uint8)])
    result = score()
    assert (result["flat_maps"], result["cc"]) == (1, result["per_video"][1]["cc"])


def test_unreadable_prediction_is_rejected(maps, run_user_error):
    (maps.predicted / "002/0005.png").write_text("not an image")
    assert "0005.png is not a readable image" in run_user_error("score", maps.predicted, maps.ground_truth)


def test_different_frame_numbers_are_rejected(maps, run_user_error):
    (maps.predicted / "002/0005.png").rename(maps.predicted / "002/0021.png")
    message = run_user_error("score", maps.predicted, maps.ground_truth)
    assert "numbered differently, starting at 0006.png" in message


def test_different_frame_counts_are_rejected(maps, run_user_error):
    (maps.predicted / "002/0005.png").unlink()
    assert "20 ground-truth maps and 19 predictions" in run_user_error("score", maps.predicted, maps.ground_truth)


def test_videos_of_different_splits_are_not_paired(maps, run_user_error, tmp_path):
    shutil.copytree(maps.predicted, tmp_path / "split_predicted/train")
    shutil.copytree(maps.ground_truth, tmp_path / "split_ground_truth/val")
    assert "No directory in" in run_user_error("score", tmp_path / "split_predicted", tmp_path / "split_ground_truth")
