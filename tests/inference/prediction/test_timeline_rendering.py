from types import SimpleNamespace

import av
import numpy as np
import pytest

from kinoray.inference.prediction.results import TimelineSpan
from kinoray.inference.prediction.timeline_rendering import plot_timeline
from tests.support.media import encode_video
from tests.support.predictions import find_timeline_bars

SPANS = [TimelineSpan(0, 2, "walk", 0.3), TimelineSpan(2, 8, "run", 0.9), TimelineSpan(8, 10, "walk", 0.6)]
TIMESTAMPS = [0, 0.1, 0.2, 2.5, 2.6]  # no frame starts in the second window of one second
GRAY_LEVEL = 120


@pytest.fixture(scope="module")
def bars():
    """The pixel rows and columns of each of `SPANS` in their plot."""
    png = plot_timeline(SPANS, 10, "video.mp4")
    return [find_timeline_bars(png, span.score) for span in SPANS]


def test_bars_are_positioned_by_time(bars):
    left = bars[0][1].min()
    right = bars[-1][1].max()
    for span, (_, columns) in zip(SPANS, bars, strict=True):
        seconds = 10 * (np.array([columns.min(), columns.max()]) - left) / (right - left)
        assert seconds == pytest.approx([span.start_seconds, span.end_seconds], abs=0.05)


def test_labels_have_rows_in_order_of_first_appearance(bars):
    first_walk_rows, run_rows, second_walk_rows = (rows for rows, _ in bars)
    assert first_walk_rows.max() < run_rows.min()
    np.testing.assert_array_equal(first_walk_rows, second_walk_rows)


def test_plot_without_spans_has_no_bars():
    png = plot_timeline([], 10, "video.mp4")
    for span in SPANS:
        _, columns = find_timeline_bars(png, span.score)
        assert len(columns) == 0


@pytest.fixture(scope="module")
def captioned(trained_model_directory, predict, tmp_path_factory):
    """The output of --captions, without --out, for a gray video with odd dimensions and a variable frame rate."""
    directory = tmp_path_factory.mktemp("captions")
    images = [np.full((121, 161, 3), GRAY_LEVEL, np.uint8) for _ in TIMESTAMPS]
    video = encode_video(directory / "gap.mkv", images, "ffv1", "yuv444p", timestamps=TIMESTAMPS)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        (result,) = predict(trained_model_directory, video, "--window", 1, "--captions")
    with av.open(result["captions"]) as container:
        frames = list(container.decode(video=0))
    return SimpleNamespace(
        working_directory=directory,
        timestamps=[frame.time for frame in frames],
        images=np.array([frame.to_ndarray(format="gray") for frame in frames], int),
    )


def test_captioned_video_keeps_timestamps(captioned):
    assert captioned.timestamps == pytest.approx(TIMESTAMPS)


def test_captioned_video_is_unchanged_above_caption(captioned):
    assert np.abs(captioned.images[:, :100] - GRAY_LEVEL).max() < 6


def test_every_frame_has_light_text_on_dark_band(captioned):
    for band in captioned.images[:, -10:]:
        assert np.median(band) < 60 < band.max()


def test_timeline_table_is_written_to_default_directory(captioned):
    table = (captioned.working_directory / "predictions/timeline.csv").read_text()
    assert table.startswith("video,start_seconds,end_seconds,label,score")
