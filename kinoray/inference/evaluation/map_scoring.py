"""Runs `kinoray score`: scores directories of saliency maps, from any tool, against recorded gaze."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np
from numpy.typing import NDArray

from kinoray.annotations.directory_index import DirectoryIndex, match_map_directories
from kinoray.annotations.gaze import (
    GazeDirectories,
    check_frame_pairing,
    read_fixation_image,
    read_gaze_images,
    read_saliency_map,
)
from kinoray.annotations.gaze_directories import find_gaze_directories
from kinoray.console import print_info, print_warning, track_progress
from kinoray.data.dataset import Dataset
from kinoray.data.gaze import Fixations
from kinoray.data.sampling import Indices
from kinoray.errors import UserError, format_truncated_list, pluralize, require
from kinoray.inference.evaluation.config import ScoreConfig
from kinoray.inference.evaluation.results import SaliencyResult
from kinoray.locking import OutputKind, is_output_directory
from kinoray.storage import StoragePath
from kinoray.tasks.holdout import select_holdout
from kinoray.tasks.saliency_scoring import FrameScores, GazeSource, SaliencyScorer, StoredGaze, summarize_scores
from kinoray.video.files import DecodeError, list_images, sort_naturally

type GroundTruth = StoredGaze | GazeDirectories

_ROOT_NAME = ""  # the name of a video whose images are directly in the given directory


@dataclass(frozen=True)
class ImageGaze:
    """The `GazeSource` of a video whose ground truth is image files. `fixation_paths` is empty if it has only maps."""

    map_paths: list[StoragePath]
    fixation_paths: list[StoragePath]

    def __len__(self) -> int:
        return len(self.map_paths)

    def read_fixations(self, frame_index: int) -> Fixations | None:
        """Return the fixations at `frame_index`, or None if there are only maps."""
        return read_fixation_image(self.fixation_paths[frame_index]) if self.fixation_paths else None

    def read_ground_truth(self, frame_index: int) -> tuple[Fixations | None, NDArray[np.uint8] | None]:
        """Return the fixations and the saliency map at `frame_index`. A frame without fixations has no map."""
        if self.fixation_paths:
            return read_gaze_images(self.map_paths[frame_index], self.fixation_paths[frame_index])
        saliency_map = read_saliency_map(self.map_paths[frame_index])
        return None, saliency_map if saliency_map.any() else None


def score_map_directories(config: ScoreConfig) -> SaliencyResult:
    """Score the maps under `config.predictions` against the videos with matching names under `config.truth`.

    Raises:
        UserError: If videos or frames cannot be paired, or an image is unreadable.
    """
    prediction_root = StoragePath.parse(config.predictions)
    truth_root = StoragePath.parse(config.truth)
    for directory in (prediction_root, truth_root):
        require(directory.is_directory(), f"There is no directory {directory}.")
    predictions = _find_image_directories(DirectoryIndex(prediction_root))
    ground_truths = _find_ground_truths(truth_root, config.split)
    require(predictions, f"{prediction_root} contains no images.")
    require(
        ground_truths,
        f"{truth_root} contains no ground-truth maps. If the gaze is in an eye tracker's table, create a dataset "
        "with `kinoray preprocess`, and score against that.",
    )

    # If each side has one video and either is unnamed, they belong together whatever their names.
    is_single_pair = len(predictions) == len(ground_truths) == 1 and _ROOT_NAME in (*predictions, *ground_truths)
    predictions = {name or prediction_root.name: directory for name, directory in predictions.items()}
    if is_single_pair:
        ground_truths = dict(zip(predictions, ground_truths.values(), strict=True))
    truth_names = _pair_videos(list(predictions), list(ground_truths), prediction_root, truth_root)

    prediction_paths = [list_images(predictions[name]) for name in truth_names]
    gaze_sources = [
        _open_gaze_source(name, paths, ground_truths[truth_names[name]])
        for name, paths in zip(truth_names, prediction_paths, strict=True)
    ]
    if any(isinstance(gaze, ImageGaze) and not gaze.fixation_paths for gaze in gaze_sources):
        print_info("NSS and the AUC metrics require a `fixation` directory beside each `maps` directory.")
    try:
        scores = _score_frames(SaliencyScorer(gaze_sources, config.seed), prediction_paths)
    except DecodeError as error:
        raise UserError(f"Cannot score the maps: {error}.") from error
    return SaliencyResult(summarize_scores(list(truth_names), gaze_sources, scores, _get_group_ids(gaze_sources)))


def _get_group_ids(gaze_sources: Sequence[GazeSource]) -> Indices:
    """Return the group of each of `gaze_sources`. Outside a dataset, each video is a group of its own."""
    videos = [gaze.video for gaze in gaze_sources if isinstance(gaze, StoredGaze)]
    if not videos:
        return np.arange(len(gaze_sources))
    dataset = videos[0].dataset
    indices_by_id = {video_id: index for index, video_id in enumerate(dataset.index["id"].to_pylist())}
    video_indices = np.array([indices_by_id[video.id] for video in videos])
    # The maps have no known training videos, so nothing is excluded, whatever the split.
    return select_holdout(dataset, "val", 1, video_indices, training_videos=[]).group_ids


def _find_image_directories(index: DirectoryIndex) -> dict[str, StoragePath]:
    """Return the subdirectories with images by relative path, or else the root itself if it has images."""
    names = [entry.path for entry in index.image_sequences]
    if not names and list_images(index.root):
        names = [_ROOT_NAME]
    return {name: index.root / name for name in sort_naturally(names)}


def _find_ground_truths(root: StoragePath, split: str | None) -> Mapping[str, GroundTruth]:
    """Return the ground truth by video name, from a dataset, a benchmark's layout or plain directories of maps."""
    if is_output_directory(root, OutputKind.DATASET):
        return {
            video.id: StoredGaze(video)
            for video in Dataset(root)
            if video.entry.gaze and (split is None or video.entry.splits[0] == split)
        }
    require(
        split is None,
        f"--split applies only to a dataset, and {root} is not one. Give the directory of that split's ground truth.",
    )
    index = DirectoryIndex(root)
    return find_gaze_directories(index) or {
        name: GazeDirectories(map_directory=directory, fixation_directory=None, fingerprint="")
        for name, directory in _find_image_directories(index).items()
    }


def _pair_videos(
    prediction_names: list[str], truth_names: list[str], prediction_root: StoragePath, truth_root: StoragePath
) -> dict[str, str]:
    """Return the name of the ground truth for each prediction that has one, and report the videos that are left out."""
    pairs = {}
    for name, matches in match_map_directories(prediction_names, truth_names).items():
        require(
            len(matches) == 1,
            f"The predictions in {name} match several videos: {format_truncated_list(matches)}. "
            "Narrow the ground truth, for example with --split.",
        )
        pairs[name] = matches[0]
    match_counts = Counter(pairs.values())
    repeated_names = [name for name, count in match_counts.items() if count > 1]
    require(
        not repeated_names,
        f"Several prediction directories match {format_truncated_list(repeated_names)}. Score them one at a time.",
    )
    require(
        pairs,
        f"No directory in {prediction_root} ({format_truncated_list(prediction_names)}) matches a video in "
        f"{truth_root} ({format_truncated_list(truth_names)}).",
    )

    unmatched_predictions = [name for name in prediction_names if name not in pairs]
    if unmatched_predictions:
        print_warning(
            f"Skipped the predictions for {pluralize(len(unmatched_predictions), 'video')} without ground truth: "
            f"{format_truncated_list(unmatched_predictions)}."
        )
    unmatched_truths = [name for name in truth_names if name not in match_counts]
    if unmatched_truths:
        print_info(
            f"Skipped {pluralize(len(unmatched_truths), 'video')} without predictions: "
            f"{format_truncated_list(unmatched_truths)}."
        )
    return pairs


def _open_gaze_source(name: str, prediction_paths: Sequence[StoragePath], truth: GroundTruth) -> GazeSource:
    """Return the gaze of the video `name`, after checking that its frames correspond to `prediction_paths`."""
    prediction_filenames = [path.name for path in prediction_paths]
    try:
        if isinstance(truth, StoredGaze):
            check_frame_pairing(len(truth), "frames", prediction_filenames, "predictions")
            return truth
        if truth.fixation_directory:
            gaze = ImageGaze(*truth.list_files())
        else:
            gaze = ImageGaze(list_images(truth.map_directory), fixation_paths=[])
        map_filenames = [path.name for path in gaze.map_paths]
        check_frame_pairing(
            map_filenames, "ground-truth maps", prediction_filenames, "predictions", allow_any_start=True
        )
        return gaze
    except DecodeError as error:
        raise UserError(f"Cannot score {name}: {error}.") from error


def _score_frames(scorer: SaliencyScorer, prediction_paths: Sequence[Sequence[StoragePath]]) -> list[FrameScores]:
    """Return the scores of each video. `prediction_paths` has each video's map for each of its frames."""

    def score_frame(video_index: int, frame_index: int) -> FrameScores:
        prediction = read_saliency_map(prediction_paths[video_index][frame_index])
        return scorer.score_frame(video_index, frame_index, prediction)

    cv2.setNumThreads(1)  # the pool already has one thread per core
    video_scores = []
    scored_frame_count = 0
    with (
        ThreadPoolExecutor(os.process_cpu_count()) as pool,
        track_progress("Scoring", sum(len(paths) for paths in prediction_paths), "frames") as report_progress,
    ):
        for video_index, paths in enumerate(prediction_paths):
            frame_scores = pool.map(partial(score_frame, video_index), range(len(paths)))
            video_scores.append(np.concatenate(list(frame_scores)))
            scored_frame_count += len(paths)
            report_progress(scored_frame_count)
    return video_scores
