"""`kinoray preprocess` against one ffmpeg per core: `python -m benchmarks.preprocess VIDEOS [COUNT [HEIGHT SECONDS]]`.

ffmpeg writes JPEG files of the same resolution, at the quality whose file size is nearest to kinoray's.
"""

import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.timing import compare_benchmarks, measure_seconds
from benchmarks.videos import create_parser, find_videos, link_videos, run_kinoray, transcode_videos
from kinoray.data.dataset import Dataset

FFMPEG_QUALITIES = range(2, 8)


def extract_frames(video_path, size, quality, output_directory):
    """Write the frames of `video_path` to `output_directory` on one thread, at `size` and ffmpeg's `quality`."""
    output_directory.mkdir(parents=True)
    width, height = size
    command = ["ffmpeg", "-v", "error", "-nostdin", "-threads", "1", "-i", video_path]
    command += ["-an", "-vf", f"scale={width}:{height}", "-filter_threads", "1", "-threads", "1"]
    command += ["-fps_mode", "passthrough", "-q:v", str(quality), output_directory / "%05d.jpg"]
    subprocess.run(command, check=True)


def find_matching_quality(video_path, stored_video, scratch_directory):
    """Return the ffmpeg quality at which the frames of `video_path` take about as many bytes as `stored_video`."""
    stored_bytes = sum(len(jpeg) for jpeg in stored_video.read_images("rgb", range(stored_video.entry.frame_count)))

    def measure_size_difference(quality):
        frame_directory = scratch_directory / f"quality-{quality}"
        extract_frames(video_path, stored_video.size, quality, frame_directory)
        return abs(sum(path.stat().st_size for path in frame_directory.iterdir()) - stored_bytes)

    return min(FFMPEG_QUALITIES, key=measure_size_difference)


def compare_preprocessing(videos, video_count, scratch_directory):
    """Print the comparison on `video_count` videos, which repeat the paths in `videos`."""
    source_directory = scratch_directory / "videos"
    unique_directory = scratch_directory / "unique"
    output_directory = scratch_directory / "output"
    links = link_videos(videos, source_directory, video_count)
    unique_links = link_videos(videos, unique_directory, min(video_count, len(videos)))

    # An untimed run gives each video's resolution and length, and warms the page cache.
    run_kinoray("preprocess", unique_directory, "--out", output_directory)
    stored_by_path = {unique_directory / video.id: video for video in Dataset(output_directory)}
    stored_videos = [stored_by_path[unique_links[index % len(unique_links)]] for index in range(video_count)]
    quality = find_matching_quality(links[0], stored_videos[0], scratch_directory)

    def extract_video(link, stored_video):
        extract_frames(link, stored_video.size, quality, output_directory / link.name)

    def run_baseline():
        with ThreadPoolExecutor(os.process_cpu_count()) as pool:
            list(pool.map(extract_video, links, stored_videos))

    def measure_without_output(function, *arguments):
        shutil.rmtree(output_directory)
        return measure_seconds(partial(function, *arguments))

    arguments = ["preprocess", source_directory, "--out", output_directory, "--sampling"]
    compare_benchmarks(
        f"{video_count:,} videos, {sum(video.entry.frame_count for video in stored_videos):,} frames",
        candidates={name: partial(measure_without_output, run_kinoray, *arguments, name) for name in ("all", "sparse")},
        baselines={f"ffmpeg -q:v {quality}": partial(measure_without_output, run_baseline)},
        rounds=2,
        unit="s",
        warm_up=False,
    )


def main():
    parser = create_parser(__doc__)
    parser.add_argument("count", metavar="COUNT", type=int, nargs="?", help="Repeat the videos up to this count.")
    parser.add_argument("height", metavar="HEIGHT", type=int, nargs="?", help="First transcode them to this height.")
    parser.add_argument("seconds", metavar="SECONDS", type=float, nargs="?", help="The duration after transcoding.")
    arguments = parser.parse_args()
    if arguments.height and not arguments.seconds:
        parser.error("HEIGHT requires SECONDS.")

    videos = find_videos(arguments.video_directory)
    with tempfile.TemporaryDirectory() as directory:
        if arguments.height:
            originals = videos[:1] if arguments.seconds > 60 else videos[:4]
            videos = transcode_videos(originals, Path(directory, "transcoded"), arguments.height, arguments.seconds)
        compare_preprocessing(videos, arguments.count or len(videos), Path(directory))


if __name__ == "__main__":
    main()
