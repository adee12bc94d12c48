from dataclasses import replace

import numpy as np
import pytest

from kinoray.storage import StoragePath
from kinoray.training.sweep.report import (
    MAX_PLOTTED_GROUPS,
    TrialGroup,
    combine_intervals,
    create_table,
    plot_groups,
    write_report,
)


def make_group(lr, **metrics):
    return TrialGroup({"lr": lr}, trial_count=3, metrics=metrics, parameter_count=None, clips_per_second=None)


@pytest.fixture(scope="module")
def axes():
    groups = [make_group(0.1, top1=[0.2, 0.4, 0.6]), make_group(0.2), make_group(0.3, top1=[0.7, 0.8, 0.9])]
    return plot_groups(groups, "top1", "study").axes[0]


def test_plot_labels_the_groups_that_have_results(axes):
    assert [label.get_text() for label in axes.get_yticklabels()] == ["lr=0.1", "lr=0.3"]


def test_plot_shows_the_means(axes):
    means = [container.lines[0].get_xydata()[0] for container in axes.containers]
    np.testing.assert_allclose(means, [[0.4, 0], [0.8, 1]])


def test_error_bars_span_one_standard_deviation(axes):
    x_ranges = [collection.get_segments()[0][:, 0] for collection in axes.collections]
    np.testing.assert_allclose(x_ranges, [[0.2, 0.6], [0.7, 0.9]])


def test_plot_shows_every_trial(axes):
    values = [list(line.get_xdata()) for line in axes.lines if line.get_marker() == "."]
    assert values == [[0.2, 0.4, 0.6], [0.7, 0.8, 0.9]]


def test_plot_omits_the_worst_groups_of_a_large_sweep():
    groups = [make_group(index, top1=[index / 100]) for index in range(MAX_PLOTTED_GROUPS + 1)]
    labels = plot_groups(groups, "top1", "study").axes[0].get_yticklabels()
    assert [label.get_text() for label in labels] == [group.name for group in groups[1:]]


def test_table_lists_the_headline_metric_first():
    (row,) = create_table([make_group(0.1, top5=[1.0], top1=[0.5])])
    assert list(row)[:5] == ["settings", "trials", "scored", "top1", "top1_deviation"]


def test_report_without_results_has_no_plot(tmp_path):
    files = write_report([make_group(0.1)], StoragePath.parse(tmp_path), "study")
    assert [file.name for file in files] == ["table.csv"]


def make_scores(top1):
    return {"top1": top1, "top1_ci": [top1 - 0.2, top1 + 0.1]}


def test_seeds_do_not_narrow_the_interval():
    assert combine_intervals({1: [make_scores(0.6)] * 4}, "top1") == pytest.approx((0.4, 0.7))


def test_spread_of_seeds_widens_the_interval():
    low, high = combine_intervals({1: [make_scores(0.5), make_scores(0.7)]}, "top1")
    assert (low, high) == pytest.approx((0.6 - np.hypot(0.2, 0.196), 0.6 + np.hypot(0.1, 0.196)), abs=1e-4)


def test_four_folds_halve_the_interval_around_their_mean():
    scores_by_fold = {fold: [make_scores(top1)] for fold, top1 in enumerate([0.5, 0.6, 0.6, 0.7])}
    assert combine_intervals(scores_by_fold, "top1") == pytest.approx((0.5, 0.65))


@pytest.mark.parametrize(
    ("metric", "expected"),
    [("top1", [(-0.3, False), (-0.05, True), (None, None)]), ("loss", [(None, None), (0.25, False), (0.3, False)])],
)
def test_table_says_whether_the_difference_from_the_best_is_within_the_interval(metric, expected):
    groups = [
        replace(make_group(mean, **{metric: [mean]}), intervals={metric: (mean - 0.1, mean + 0.1)})
        for mean in (0.5, 0.75, 0.8)
    ]
    comparisons = [(row["difference_from_best"], row["is_within_interval"]) for row in create_table(groups)]
    assert comparisons == [pytest.approx(comparison) for comparison in expected]


def test_table_compares_the_metric_that_the_trials_selected():
    group = replace(
        make_group(0.1, top1=[0.5], map=[0.6], macro_f1=[0.4]), validations=[{"headline_metric": "macro_f1"}]
    )
    assert list(create_table([group])[0])[3] == "macro_f1"
