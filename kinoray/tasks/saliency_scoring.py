"""Scoring of saliency maps against the gaze of a set of videos, shared by validation, `evaluate` and `score`."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from kinoray.data.dataset import StoredVideo
from kinoray.data.gaze import Fixations, read_fixations, read_saliency_map
from kinoray.tasks.intervals import compute_mean_interval
from kinoray.tasks.metric_formats import SALIENCY_METRICS
from kinoray.tasks.saliency_metrics import (
    METRIC_NAMES,
    Points,
    SaliencyMap,
    compute_metrics,
    create_center_prior,
    merge_fixations,
)

# The shuffled AUC takes its negatives from this many frames, sampled from a pool that is read once.
NEGATIVE_FRAME_COUNT = 10
NEGATIVE_POOL_SIZE = 1000

FrameScores = NDArray[np.float64]  # (frames, 2, metrics); the second axis is indexed by the constants below
PREDICTION_COLUMN = 0
CENTER_PRIOR_COLUMN = 1


class GazeSource(Protocol):
    """The recorded gaze of one video."""

    def __len__(self) -> int:
        """Return the number of frames."""

    def read_fixations(self, frame_index: int) -> Fixations | None:
        """Return the fixations at `frame_index`, or None if only maps were recorded."""

    def read_ground_truth(self, frame_index: int) -> tuple[Fixations | None, NDArray[np.uint8] | None]:
        """Return the fixations and the saliency map at `frame_index`. A frame without fixations has no map."""


@dataclass(frozen=True)
class StoredGaze:
    """The `GazeSource` of a video in a dataset."""

    video: StoredVideo

    def __len__(self) -> int:
        return self.video.entry.frame_count

    def read_fixations(self, frame_index: int) -> Fixations:
        """Return the fixations at `frame_index`."""
        return read_fixations(self.video, frame_index)

    def read_ground_truth(self, frame_index: int) -> tuple[Fixations, NDArray[np.uint8] | None]:
        """Return the fixations at `frame_index`, and its saliency map if it has fixations."""
        fixations = self.read_fixations(frame_index)
        # The run boundaries alternate between start and stop, so an odd insertion point is inside a run.
        if bisect_right(self.video.entry.fixation_runs or [], frame_index) % 2 == 0:
            return fixations, None
        return fixations, read_saliency_map(self.video, frame_index)


class SaliencyScorer:
    """Scores predicted maps against the gaze of `videos`. `seed` selects the negatives of the shuffled AUC."""

    def __init__(self, videos: Sequence[GazeSource], seed: int = 0) -> None:
        self.videos = videos
        self._seed = seed
        frame_counts = [len(video) for video in videos]
        total_frames = sum(frame_counts)
        positions = np.random.default_rng(seed).choice(
            total_frames, min(total_frames, NEGATIVE_POOL_SIZE), replace=False
        )
        self._negative_pool: list[Fixations] = []
        for video_index, frame_index in locate_positions(np.sort(positions), frame_counts):
            fixations = videos[video_index].read_fixations(frame_index)
            if fixations and len(fixations.points):
                self._negative_pool.append(fixations)

    def score_frame(self, video_index: int, frame_index: int, prediction: NDArray[np.uint8]) -> FrameScores:
        """Score `prediction` and the center prior on one frame of `videos[video_index]`.

        The result has one row, or no row if the frame has no fixations.
        """
        fixations, target_image = self.videos[video_index].read_ground_truth(frame_index)
        if target_image is None:
            return np.empty((0, 2, len(METRIC_NAMES)))
        size = (target_image.shape[1], target_image.shape[0])
        target = SaliencyMap(target_image)
        points = fixations.points if fixations else None
        negatives = self._sample_negatives(video_index, frame_index, size)
        candidates = (SaliencyMap(prediction, size), create_center_prior(size))
        return np.array([[compute_metrics(candidate, target, points, negatives) for candidate in candidates]])

    def _sample_negatives(self, video_index: int, frame_index: int, size: tuple[int, int]) -> Points | None:
        pool = self._negative_pool
        if not pool:
            return None
        rng = np.random.default_rng((self._seed, video_index, frame_index))
        indices = rng.choice(len(pool), min(len(pool), NEGATIVE_FRAME_COUNT), replace=False)
        return merge_fixations([pool[index] for index in indices], size)


def locate_positions(positions: NDArray[np.int64], lengths: Sequence[int]) -> list[tuple[int, int]]:
    """Convert `positions` in the concatenation of sequences with `lengths` to (sequence index, offset) pairs."""
    starts = np.cumsum([0, *lengths])
    sequence_indices = np.searchsorted(starts, positions, "right") - 1
    offsets = positions - starts[sequence_indices]
    return list(zip(sequence_indices.tolist(), offsets.tolist(), strict=True))


def average_scores(scores: FrameScores, column: int = PREDICTION_COLUMN) -> dict[str, float | None]:
    """Return the mean of each metric in `column` over the frames where it is defined, or None if there are none."""
    means: dict[str, float | None] = {}
    for name, values in zip(METRIC_NAMES, scores[:, column].T, strict=True):
        defined_values = values[~np.isnan(values)]
        means[name] = float(defined_values.mean()) if len(defined_values) else None
    return means


def summarize_frames(
    scores: FrameScores,
    video_positions: NDArray[np.integer],
    group_ids: NDArray[np.integer],
    is_unshared: NDArray[np.bool_] | None = None,
) -> dict[str, Any]:
    """Return the numbers of "videos", "groups" and "frames", and each metric with its interval under `<metric>_ci`.

    "unshared" has the same for the frames of the videos in `is_unshared`, if those are some but not all of the frames.

    Args:
        scores: The scores of all frames.
        video_positions: For each frame, the index of its video in the following arrays.
        group_ids: The group of each video.
        is_unshared: Whether each video has nothing in common with the train split, if there is one.
    """

    def summarize_subset(is_selected: NDArray[np.bool_]) -> dict[str, Any]:
        selected_scores = scores[is_selected]
        frame_groups = group_ids[video_positions[is_selected]]
        summary: dict[str, Any] = {
            "videos": len(np.unique(video_positions[is_selected])),
            "groups": len(np.unique(frame_groups)),
            "frames": len(selected_scores),
            **average_scores(selected_scores),
        }
        for name, values in zip(METRIC_NAMES, selected_scores[:, PREDICTION_COLUMN].T, strict=True):
            summary[f"{name}_ci"] = compute_mean_interval(values, frame_groups, SALIENCY_METRICS[name].bounds)
        return summary

    unshared_summary = None
    if is_unshared is not None and 0 < is_unshared[video_positions].sum() < len(scores):
        unshared_summary = summarize_subset(is_unshared[video_positions])
    summary = summarize_subset(np.ones(len(scores), bool))
    notes = []
    if summary["groups"] == 1:
        notes.append("The score has no confidence interval, because all frames are from one video or group.")
    return summary | {"unshared": unshared_summary, "notes": notes}


def summarize_scores(
    video_ids: Sequence[str],
    videos: Sequence[GazeSource],
    scores: Sequence[FrameScores],
    group_ids: NDArray[np.integer],
    is_unshared: NDArray[np.bool_] | None = None,
) -> dict[str, Any]:
    """Return the JSON result of an evaluation: that of `summarize_frames`, and the means of each video.

    All arguments have one entry per video.
    """
    all_scores = np.concatenate(scores)
    video_positions = np.repeat(np.arange(len(scores)), [len(video_scores) for video_scores in scores])
    return summarize_frames(all_scores, video_positions, group_ids, is_unshared) | {
        "videos": len(videos),
        "frames_without_fixations": sum(len(video) for video in videos) - len(all_scores),
        "flat_maps": int(np.isnan(all_scores[:, PREDICTION_COLUMN, METRIC_NAMES.index("cc")]).sum()),
        "centre_gaussian": average_scores(all_scores, CENTER_PRIOR_COLUMN),
        "per_video": [
            {"video": video_id, "frames": len(video_scores), **average_scores(video_scores)}
            for video_id, video_scores in zip(video_ids, scores, strict=True)
        ],
    }
