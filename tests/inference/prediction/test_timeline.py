from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from kinoray import Predictor
from kinoray.inference.prediction.classification import Prediction
from kinoray.inference.prediction.timeline import WindowPrediction, merge_windows
from tests.support.media import encode_video, make_texture
from tests.support.predictions import find_timeline_bars

WINDOW_SECONDS = 1.2
WINDOW_FRAME_COUNT = 12  # at the 10 frames per second of `encode_video`
CLASSES = ["a", "b", "c"]

probability_matrices = st.lists(st.lists(st.floats(0, 1), min_size=3, max_size=3), min_size=1, max_size=12)


def render_moving_texture(seed):
    """Return one window of frames, whose texture, brightness and motion depend on `seed`."""
    texture = make_texture(40, 48, seed) // (seed + 1)
    return [np.roll(texture, frame_index * (seed - 1), axis=seed % 2) for frame_index in range(WINDOW_FRAME_COUNT)]


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """A lossless video of three windows and five more frames, and a separate video for each of its windows."""
    directory = tmp_path_factory.mktemp("timeline_videos")
    windows = [render_moving_texture(seed) for seed in range(3)]
    frames = [*windows[0], *windows[1], *windows[2], *windows[0][:5]]
    windows.append(frames[-WINDOW_FRAME_COUNT:])
    return SimpleNamespace(
        whole=encode_video(directory / "whole.mkv", frames, "ffv1"),
        windows=[encode_video(directory / f"{index}.mkv", window, "ffv1") for index, window in enumerate(windows)],
    )


def predict_timeline(predict, model, video, output_directory):
    """Return the JSON result for `video`, and the columns of its embeddings table."""
    (result,) = predict(model, video, "--window", WINDOW_SECONDS, "--embeddings", "--out", output_directory)
    columns = parquet.read_table(output_directory / "embeddings.parquet").to_pydict()
    return SimpleNamespace(result=result, columns=columns)


@pytest.fixture(scope="module")
def timeline(classifier_directory, videos, predict, tmp_path_factory):
    return predict_timeline(predict, classifier_directory, videos.whole, tmp_path_factory.mktemp("timeline"))


@pytest.fixture(scope="module")
def streaming_timeline(online_model_directory, videos, predict, tmp_path_factory):
    return predict_timeline(predict, online_model_directory, videos.windows[0], tmp_path_factory.mktemp("streaming"))


def test_windows_cover_video_without_gaps(timeline):
    assert timeline.columns["start_seconds"] == [0, 1.2, 2.4, 3.6]
    assert timeline.columns["end_seconds"] == [1.2, 2.4, 3.6, 4.1]


def test_each_window_is_classified_as_independent_video(timeline, classifier_directory, videos):
    predictor = Predictor(classifier_directory, "cpu")
    expected = np.concatenate([predictor.embeddings(path) for path in videos.windows])
    assert np.ptp(expected, axis=0).max() > 1e-2  # the windows are distinguishable
    np.testing.assert_allclose(timeline.columns["embedding"], expected, atol=1e-5)


def test_spans_cover_whole_video(timeline):
    spans = timeline.result["spans"]
    assert (spans[0]["start_seconds"], spans[-1]["end_seconds"]) == (0, 4.1)


def test_predictor_timeline_matches_command(timeline, classifier_directory, videos):
    spans = Predictor(classifier_directory, "cpu").timeline(videos.whole, WINDOW_SECONDS)
    assert [asdict(span) for span in spans] == timeline.result["spans"]


def test_plot_has_bar_for_every_span(timeline):
    png = Path(timeline.result["plot"]).read_bytes()
    min_pixels_per_second = 200  # the time axis is over 1,000 pixels wide
    for span in timeline.result["spans"]:
        _, columns = find_timeline_bars(png, span["score"])
        assert len(columns) > min_pixels_per_second * (span["end_seconds"] - span["start_seconds"])


def test_streaming_model_takes_one_step_per_segment(streaming_timeline):
    assert streaming_timeline.columns["end_seconds"] == [0.3, 0.6, 0.9, 1.2]


def test_streaming_steps_average_to_clip_embedding(streaming_timeline, online_model_directory, videos):
    (expected,) = Predictor(online_model_directory, "cpu").embeddings(videos.windows[0])
    np.testing.assert_allclose(np.mean(streaming_timeline.columns["embedding"], axis=0), expected, atol=1e-5)


def merge_unit_windows(probabilities, multi_label):
    """Merge windows of one second each, so that the times of a span are row indices of `probabilities`."""
    windows = [
        WindowPrediction(index, index + 1, Prediction(np.array(row), embeddings=None))
        for index, row in enumerate(probabilities)
    ]
    return merge_windows(windows, CLASSES, multi_label=multi_label)


def get_expected_labels(probabilities, multi_label):
    if multi_label:
        return (np.array(probabilities) > 0.5).astype(int)
    return np.eye(len(CLASSES), dtype=int)[np.argmax(probabilities, axis=1)]


@given(probability_matrices, st.booleans())
def test_spans_cover_each_predicted_label_once(probabilities, multi_label):
    coverage = np.zeros(np.shape(probabilities), int)
    for span in merge_unit_windows(probabilities, multi_label):
        coverage[span.start_seconds : span.end_seconds, CLASSES.index(span.label)] += 1
    np.testing.assert_array_equal(coverage, get_expected_labels(probabilities, multi_label))


@given(probability_matrices, st.booleans())
def test_adjacent_windows_with_same_label_form_one_span(probabilities, multi_label):
    label_starts = np.diff(get_expected_labels(probabilities, multi_label), axis=0, prepend=0) == 1
    assert len(merge_unit_windows(probabilities, multi_label)) == label_starts.sum()


@given(probability_matrices, st.booleans())
def test_span_score_is_mean_of_its_windows(probabilities, multi_label):
    for span in merge_unit_windows(probabilities, multi_label):
        window_scores = np.array(probabilities)[span.start_seconds : span.end_seconds, CLASSES.index(span.label)]
        assert span.score == pytest.approx(window_scores.mean(), abs=1e-9)


def test_span_score_is_weighted_by_window_duration():
    windows = [
        WindowPrediction(0, 3, Prediction(np.array([0.9, 0.1, 0]), embeddings=None)),
        WindowPrediction(3, 4, Prediction(np.array([0.5, 0.3, 0.2]), embeddings=None)),
    ]
    (span,) = merge_windows(windows, CLASSES, multi_label=False)
    assert span.score == pytest.approx(0.8)
