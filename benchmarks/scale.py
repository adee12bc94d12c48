"""How time and memory scale with many videos, a large index and an hour of 1080p: `python -m benchmarks.scale`."""

import os
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import psutil

from benchmarks.timing import measure_seconds
from benchmarks.videos import KINORAY_EXECUTABLE, link_videos
from kinoray.config.train import ClassifierTrainConfig
from kinoray.console import print_text
from kinoray.data.clip_spec import ClipSpec
from kinoray.data.dataset import Dataset
from kinoray.data.writer import publish_dataset
from kinoray.storage import StoragePath
from kinoray.tasks.classification import ClassificationTask
from kinoray.video.synthetic import DIRECTIONS, render_drifting_shapes, write_video

VIDEO_COUNTS = (1000, 10_000)
UNIQUE_VIDEO_COUNT = 50
INDEX_REPETITIONS = 25
LONG_VIDEO_MINUTES = (1, 60)
DECODER_MODULE = "kinoray.video.decoder_process"


def profile_preprocess(title, source_directory, output_directory):
    """Run `preprocess`, and print its duration and the peak resident memory of its driver and of a task."""
    start_time = time.perf_counter()
    driver_bytes = 0
    task_bytes = 0
    driver = psutil.Popen(
        [KINORAY_EXECUTABLE, "preprocess", source_directory, "--out", output_directory],
        env=os.environ | {"RAY_ADDRESS": "local"},  # use Ray Data, as on a cluster, even with few cores
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    while driver.poll() is None:
        with suppress(psutil.Error):
            driver_bytes = max(driver_bytes, driver.memory_info().rss)
            for child in driver.children(recursive=True):
                if DECODER_MODULE in child.cmdline() and child.ppid() != driver.pid:  # the decoder of a Ray task
                    task_bytes = max(task_bytes, child.memory_info().rss + child.parent().memory_info().rss)
        time.sleep(0.25)
    frame_count = sum(Dataset(output_directory).index["frames"].to_pylist())
    print_text(
        f"{title}: {frame_count:,} frames in {time.perf_counter() - start_time:.1f} s; "
        f"driver {driver_bytes / 1e6:.0f} MB, task with decoder {task_bytes / 1e6:.0f} MB"
    )


def repeat_video(source_path, output_path, repetitions):
    """Write `repetitions` consecutive copies of the video at `source_path` to `output_path`, without re-encoding."""
    output_path.parent.mkdir()
    with av.open(output_path, "w") as output, av.open(source_path) as source:
        output_stream = output.add_stream_from_template(source.streams.video[0])
        for repetition in range(repetitions):
            source.seek(0)
            for packet in source.demux(video=0):
                if packet.size == 0:
                    continue
                offset = repetition * packet.stream.duration
                packet.pts += offset
                packet.dts += offset
                packet.stream = output_stream
                output.mux(packet)


def profile_many_videos(scratch_directory, rng):
    """Preprocess each of `VIDEO_COUNTS` small videos, and return the last dataset."""
    videos = [scratch_directory / f"small/{index}.mp4" for index in range(UNIQUE_VIDEO_COUNT)]
    for video in videos:
        write_video(video, render_drifting_shapes(DIRECTIONS["right"], 64, 16, rng))
    for count in VIDEO_COUNTS:
        source_directory = scratch_directory / f"videos-{count}"
        output_directory = scratch_directory / f"shards-{count}"
        link_videos(videos, source_directory, count)
        profile_preprocess(f"{count:,} videos", source_directory, output_directory)
    return Dataset(output_directory)


def profile_large_index(dataset, directory):
    """Publish an index in `directory` that repeats the videos of `dataset`, and print how long it takes to open."""
    unique_entries = [video.entry for video in dataset]
    entries = [replace(entry, id=f"{copy}/{entry.id}") for copy in range(INDEX_REPETITIONS) for entry in unique_entries]
    publish_dataset(StoragePath.parse(directory), dataset.manifest, entries)
    open_seconds = measure_seconds(lambda: Dataset(directory)[len(entries) - 1])
    task_seconds = measure_seconds(lambda: ClassificationTask(Dataset(directory), ClipSpec(), ClassifierTrainConfig()))
    print_text(f"{len(entries):,} videos: {open_seconds:.3f} s to open, {task_seconds:.2f} s with splits and labels")


def profile_long_videos(scratch_directory, rng):
    """Preprocess one 1080p video of each duration in `LONG_VIDEO_MINUTES`."""
    one_second_video = scratch_directory / "1080p.mp4"
    square_frames = render_drifting_shapes(DIRECTIONS["right"], 1080, 25, rng)
    write_video(one_second_video, np.tile(square_frames, (1, 1, 2, 1))[:, :, :1920].copy())
    for minutes in LONG_VIDEO_MINUTES:
        source_directory = scratch_directory / f"long-{minutes}"
        repeat_video(one_second_video, source_directory / "long.mp4", 60 * minutes)
        profile_preprocess(f"{minutes} min of 1080p", source_directory, scratch_directory / f"long-{minutes}-shards")


def main():
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        dataset = profile_many_videos(Path(directory), rng)
        profile_large_index(dataset, Path(directory, "large-index"))
        profile_long_videos(Path(directory), rng)


if __name__ == "__main__":
    main()
