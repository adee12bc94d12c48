import numpy as np
import pytest
from sklearn import metrics

from kinoray.tasks.classification_metrics import (
    MAX_CURVE_CLASSES,
    LabeledPredictions,
    compute_calibration_bins,
    compute_precision_recall_curves,
    compute_scores,
    compute_top_k_hits,
    count_confusions,
    resample_class_metrics,
    summarize_predictions,
)
from kinoray.tasks.holdout import Holdout
from kinoray.tasks.intervals import GroupJackknife

SINGLE_LABEL = LabeledPredictions(
    logits=np.float32([[3, 2, 1, 0], [3, 2, 1, 0], [0, 3, 2, 1], [3, 0, 1, 2]]),
    labels=np.eye(4, dtype=bool)[[0, 0, 0, 3]],
    classes=["a", "b", "c", "d"],
)

# The first class is ranked imperfectly, the second has tied logits, and the third has no videos.
MULTI_LABEL = LabeledPredictions(
    logits=np.float32([[4, 0, 1], [3, 0, 1], [2, 0, 1], [-1, 0, 1]]),
    labels=np.array([[1, 1, 0], [0, 0, 0], [1, 0, 0], [0, 0, 0]], bool),
    classes=["a", "b", "c"],
    multi_label=True,
)


def create_predictions(true_classes, predicted_classes, class_count=2):
    one_hot = np.eye(class_count, dtype=bool)
    return LabeledPredictions(np.float32(one_hot[predicted_classes]), one_hot[true_classes], list("abc"[:class_count]))


def create_random_predictions(video_count, class_count, multi_label=False):
    """Return predictions that are better than chance. Their logits are rounded, so that there are ties."""
    rng = np.random.default_rng(0)
    labels = np.eye(class_count, dtype=bool)[rng.integers(class_count, size=video_count)]
    if multi_label:
        labels |= rng.random(labels.shape) < 0.2
    logits = np.float32(labels + rng.normal(size=labels.shape)).round()
    return LabeledPredictions(logits, labels, [str(index) for index in range(class_count)], multi_label)


def summarize(predictions, is_unshared=None):
    indices = np.arange(len(predictions.labels))
    keep_all = np.ones(len(indices), bool)
    is_unshared = keep_all if is_unshared is None else np.array(is_unshared)
    holdout = Holdout(is_kept=keep_all, video_indices=indices, group_ids=indices, is_unshared=is_unshared, notes=[])
    return summarize_predictions(predictions, holdout)


def test_macro_averages_cover_the_classes_with_videos():
    expected = {"top1": 0.5, "top5": 1, "mean_class": 1 / 3, "macro_f1": 1 / 3, "missing_classes": 2}
    summary = summarize(SINGLE_LABEL)
    assert {name: summary[name] for name in expected} == pytest.approx(expected)


def test_missing_classes_are_named():
    (note,) = summarize(SINGLE_LABEL)["notes"]
    assert "cover 2 of 4 classes. The split has no videos of b, c." in note


def test_scores_equal_the_multiclass_scores_of_scikit_learn():
    predictions = create_random_predictions(60, 3)
    true_classes = predictions.labels.argmax(axis=1)
    expected = {
        "mean_class": metrics.balanced_accuracy_score(true_classes, predictions.top_classes),
        "macro_f1": metrics.f1_score(true_classes, predictions.top_classes, average="macro"),
        "roc_auc": metrics.roc_auc_score(true_classes, predictions.probabilities, multi_class="ovr"),
        "map": metrics.average_precision_score(true_classes, predictions.probabilities),
    }
    scores = compute_scores(predictions, np.arange(60))
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("multi_label", [False, True])
def test_each_resample_has_the_metrics_of_the_other_groups(multi_label):
    """With few videos, some resamples lose a class."""
    predictions = create_random_predictions(16, 5, multi_label)
    group_ids = np.arange(16) % 3
    jackknife = GroupJackknife(group_ids)
    replicates = resample_class_metrics(predictions, jackknife)
    omitted_groups = jackknife.count_samples(np.arange(16), group_ids, 3).argmin(axis=1)
    assert sorted(omitted_groups) == [0, 1, 2]
    for index, group_id in enumerate(omitted_groups):
        expected = predictions.select_videos(group_ids != group_id).class_metrics
        for name, values in replicates.items():
            np.testing.assert_allclose(values[index], getattr(expected, name), err_msg=name)


def test_rare_class_widens_the_interval_of_macro_averages():
    true_classes = [0] * 200 + [1] * 2
    summary = summarize(create_predictions(true_classes, true_classes))
    assert summary["top1_ci"][0] > 0.98
    assert summary["mean_class_ci"][0] < 0.65


def test_roc_auc_is_none_if_all_videos_have_one_class():
    summary = summarize(create_predictions([0, 0], [0, 1]))
    assert (summary["roc_auc"], summary["roc_auc_ci"]) == (None, None)


def test_precision_is_undefined_for_a_class_that_is_never_predicted():
    np.testing.assert_allclose(SINGLE_LABEL.class_metrics.precision, [2 / 3, 0, np.nan, np.nan])


def test_multi_label_recall_uses_a_threshold_for_each_class():
    np.testing.assert_allclose(MULTI_LABEL.class_metrics.recall, [1, 0, np.nan])


def test_average_precision_of_each_class():
    np.testing.assert_allclose(MULTI_LABEL.class_metrics.average_precision, [(1 + 2 / 3) / 2, 1 / 4, np.nan])


@pytest.mark.parametrize(("k", "expected"), [(1, [True, False, False]), (5, [True, True, False])])
def test_top_k_breaks_ties_by_class_index(k, expected):
    labels = np.eye(7, dtype=bool)[[0, 4, 5]]
    assert compute_top_k_hits(np.zeros((3, 7), np.float32), labels, k).tolist() == expected


def test_baseline_predicts_the_largest_class():
    summary = summarize(create_predictions([1, 1, 1, 0], [0, 1, 0, 1]))
    assert (summary["majority_class"], summary["majority_baseline"]) == ("b", 0.75)


@pytest.mark.parametrize(
    ("true_classes", "predicted_classes", "expected"),
    [([0, 1, 1], [1, 1, 1], "b"), ([0, 1, 1], [1, 0, 1], None), ([1, 1], [1, 1], None), ([0], [1], None)],
)
def test_constant_prediction_is_reported_unless_it_is_expected(true_classes, predicted_classes, expected):
    summary = summarize(create_predictions(true_classes, predicted_classes))
    assert summary["only_predicted_class"] == expected
    assert ("The model predicts only one class: b." in summary["notes"]) == (expected is not None)


def test_unshared_videos_are_also_scored_alone():
    summary = summarize(SINGLE_LABEL, is_unshared=[False, True, True, True])
    assert (summary["top1"], summary["unshared"]["top1"], summary["unshared"]["videos"]) == (0.5, 1 / 3, 3)


@pytest.mark.parametrize("is_unshared", [False, True])
def test_there_is_no_unshared_score_for_none_or_all_of_the_videos(is_unshared):
    assert summarize(SINGLE_LABEL, is_unshared=[is_unshared] * 4)["unshared"] is None


def test_confusions_are_the_nonzero_cells():
    cells = [(cell["true_label"], cell["predicted_label"], cell["videos"]) for cell in count_confusions(SINGLE_LABEL)]
    assert cells == [("a", "a", 2), ("a", "b", 1), ("d", "a", 1)]


def test_curves_are_those_of_the_weakest_classes():
    predictions = create_random_predictions(200, MAX_CURVE_CLASSES + 2)
    curves = compute_precision_recall_curves(predictions)
    expected = sorted(predictions.class_metrics.average_precision)[:MAX_CURVE_CLASSES]
    assert [curve["average_precision"] for curve in curves] == expected
    areas = [-np.diff(curve["recall"]) @ curve["precision"][:-1] for curve in curves]
    assert areas == pytest.approx(expected, abs=1e-3)


def test_calibration_compares_confidence_with_accuracy():
    logits = np.log(np.float32([[0.65, 0.35], [0.08, 0.92], [1, 1e-30]]))
    bins = compute_calibration_bins(LabeledPredictions(logits, np.eye(2, dtype=bool)[[0, 0, 0]], ["a", "b"]))
    assert bins == [
        pytest.approx({"count": 1, "probability": 0.65, "accuracy": 1}),
        pytest.approx({"count": 2, "probability": 0.96, "accuracy": 0.5}),
    ]
