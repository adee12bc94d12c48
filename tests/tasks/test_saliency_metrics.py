import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import plain_metrics
from kinoray.annotations.gaze import render_saliency_map
from kinoray.data.gaze import Fixations
from kinoray.tasks.saliency_metrics import (
    METRIC_NAMES,
    SaliencyMap,
    compute_auc_judd,
    compute_auc_shuffled,
    compute_metrics,
    merge_fixations,
)

RAMP = np.tile(np.arange(101, dtype=np.uint8), (4, 1))  # The value of a pixel is its x coordinate.


def make_points(x_coordinates):
    return np.array([(x, 0) for x in x_coordinates])


def make_mask(points, shape):
    mask = np.zeros(shape, bool)
    mask[points[:, 1], points[:, 0]] = True
    return mask


@pytest.mark.parametrize(
    ("fixations", "negatives", "expected"),
    [
        ([90, 100], [0, 35, 79], 1),
        ([0, 35], [40, 100], 0),
        ([15, 55, 95], [15, 55, 95], 0.5),  # A bias that all frames share scores at chance.
        ([59], [51], 0.5),  # The thresholds are 0.1 apart.
        ([60], [59], 1),
        ([25, 75], [5, 55, 75, 95], (1 + 2.5) / 8),
    ],
)
def test_shuffled_auc_matches_known_values(fixations, negatives, expected):
    auc = compute_auc_shuffled(SaliencyMap(RAMP), make_points(fixations), make_points(negatives))
    assert auc == pytest.approx(expected)


def test_auc_judd_averages_over_the_order_of_ties():
    constant_map = SaliencyMap(np.zeros_like(RAMP))
    auc = compute_auc_judd(constant_map, make_points([3, 50, 70]))
    assert auc == pytest.approx(0.625)  # The last fixation is at the ROC point (3/4, 1).


def test_merged_fixations_are_rescaled_and_deduplicated():
    frames = [Fixations((10, 40), np.array([[9, 0], [4, 39]])), Fixations((20, 10), np.array([[19, 0]]))]
    assert merge_fixations(frames, (20, 10)).tolist() == [[19, 0], [9, 9]]


@given(st.integers(0, 10**6), st.sampled_from([2, 16, 256]), st.sampled_from([np.uint8, np.float32]))
def test_metrics_match_the_reference_implementations(seed, level_count, dtype):
    """Both reference AUCs are randomized, so the metrics must match their means."""
    rng = np.random.default_rng(seed)
    prediction = (rng.integers(level_count, size=(12, 16)) * (255 // (level_count - 1))).astype(dtype)
    fixations = np.unique(rng.integers(12, size=(9, 2)), axis=0)
    negatives = np.unique(rng.integers(12, size=(30, 2)), axis=0)
    target = render_saliency_map(fixations, (16, 12), 1.5)
    fixation_mask = make_mask(fixations, prediction.shape)

    expected = plain_metrics.compute_metrics(
        prediction, target, fixation_mask, make_mask(negatives, prediction.shape), rng
    )
    expected["auc_judd"] = np.mean(
        [plain_metrics.compute_auc_judd(prediction.astype(float), fixation_mask, rng) for _ in range(200)]
    )
    values = compute_metrics(SaliencyMap(prediction), SaliencyMap(target), fixations, negatives)
    tolerances = {"auc_judd": 0.02, "auc_shuffled": 0.04}
    for name, value in zip(METRIC_NAMES, values, strict=True):
        assert value == pytest.approx(expected[name], abs=tolerances.get(name, 1e-5)), name
