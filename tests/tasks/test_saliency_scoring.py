import numpy as np
import pytest

from kinoray.tasks.saliency_metrics import METRIC_NAMES
from kinoray.tasks.saliency_scoring import summarize_frames

# Four videos of ten frames each, in which every metric has the value of the video.
VIDEO_POSITIONS = np.arange(4).repeat(10)
SCORES = np.tile(np.array([0.4, 0.45, 0.5, 0.65])[VIDEO_POSITIONS, None, None], (1, 2, len(METRIC_NAMES)))


def test_interval_widens_if_videos_form_groups():
    video_interval = summarize_frames(SCORES, VIDEO_POSITIONS, np.arange(4))["nss_ci"]
    group_interval = summarize_frames(SCORES, VIDEO_POSITIONS, np.array([0, 0, 1, 1]))["nss_ci"]
    assert group_interval[0] < video_interval[0] < 0.5 < video_interval[1] < group_interval[1]


def test_single_group_has_a_note_instead_of_an_interval():
    summary = summarize_frames(SCORES, VIDEO_POSITIONS, np.zeros(4, int))
    assert summary["cc_ci"] is None
    assert "no confidence interval" in summary["notes"][0]


def test_unshared_videos_are_also_scored_alone():
    unshared = summarize_frames(SCORES, VIDEO_POSITIONS, np.arange(4), np.arange(4) < 2)["unshared"]
    assert (unshared["videos"], unshared["frames"], unshared["cc"]) == (2, 20, pytest.approx(0.425))
