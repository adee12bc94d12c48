"""Time, memory and recall of grouping and splitting 250,000 videos: `python -m benchmarks.grouping`.

The descriptors are random vectors, so the figures describe the search, and not the descriptors' accuracy.
"""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from kinoray.console import print_table
from kinoray.data.descriptors import VideoDescriptors
from kinoray.data.schema import ShardLocation, SplitOptions
from kinoray.pipelines.splits import SplitCandidate, SplitPlan, assign_splits
from kinoray.video.descriptors import FINGERPRINT_BYTES, SCENE_NORM, SCENE_SHAPE

VIDEO_COUNT = 250_000
CLASS_COUNT = 400
SCENE_SIMILARITY = 0.8  # between two videos of one scene
COPY_BIT_FLIP_PROBABILITY = 0.08
COPY_FRACTION = 0.1
CHUNK_SIZE = 4096


def create_descriptors(video_count, scene_count, rng):
    """Return descriptors in which video i shows scene i modulo `scene_count`, and the last videos copy the first."""
    scenes = np.empty((video_count, *SCENE_SHAPE), np.int8)
    fingerprints = rng.integers(256, size=(video_count, FINGERPRINT_BYTES), dtype=np.uint8)
    scale = SCENE_NORM / np.sqrt(SCENE_SHAPE[1])
    scene_vectors = rng.integers(2, size=(scene_count, 1, SCENE_SHAPE[1]), dtype=np.int8) * 2 - 1
    for indices in np.array_split(np.arange(video_count), video_count // CHUNK_SIZE + 1):
        noise = rng.standard_normal((len(indices), *SCENE_SHAPE), np.float32)
        views = np.sqrt(SCENE_SIMILARITY) * scene_vectors[indices % scene_count] + np.sqrt(1 - SCENE_SIMILARITY) * noise
        scenes[indices] = np.rint(views * scale)
    copy_count = int(COPY_FRACTION * video_count)
    is_flipped = rng.random((copy_count, 8 * FINGERPRINT_BYTES), np.float32) < COPY_BIT_FLIP_PROBABILITY
    fingerprints[-copy_count:] = fingerprints[:copy_count] ^ np.packbits(is_flipped, axis=1)
    return VideoDescriptors(scenes, fingerprints)


def create_videos(video_count, scene_count):
    """Return videos without a split. Each scene has one class, unless there are fewer scenes than classes."""
    videos = []
    for index in range(video_count):
        label = str(index % max(scene_count, CLASS_COUNT) % CLASS_COUNT)
        location = ShardLocation("shard", index, 1, str(index), [0], [0])
        videos.append(SplitCandidate(f"{label}/{index}.mp4", (label,), (), (), location, size_bytes=index))
    return videos


def profile_grouping(video_count, scene_count):
    """Group and split `video_count` videos of `scene_count` scenes, and return a table row."""
    descriptors = create_descriptors(video_count, scene_count, np.random.default_rng(0))
    videos = create_videos(video_count, scene_count)
    start_time = time.perf_counter()
    result = assign_splits(videos, [], SplitPlan(SplitOptions()), lambda _: descriptors, {"shard"})
    seconds = time.perf_counter() - start_time

    groups = np.array(result.groups)
    scene_recall = np.mean(groups[scene_count:] == groups[:-scene_count])
    copy_count = int(COPY_FRACTION * video_count)
    copy_recall = np.mean([duplicate_set is not None for duplicate_set in result.duplicate_sets[-copy_count:]])
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    return f"{scene_count:,}", f"{seconds:.0f}", f"{peak_megabytes:.0f}", f"{scene_recall:.1%}", f"{copy_recall:.1%}"


def main():
    video_count = int(sys.argv[1]) if len(sys.argv) > 1 else VIDEO_COUNT
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:  # each case has its own peak memory
        rows = [pool.submit(profile_grouping, video_count, count).result() for count in (video_count // 2, 100, 1)]
    print_table(["scenes", "s", "peak MB", "scene pairs found", "copies found"], rows)


if __name__ == "__main__":
    main()
