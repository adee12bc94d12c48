"""Input videos for the benchmarks, and the `kinoray` command that processes them."""

import argparse
import subprocess
import sys
from pathlib import Path

from kinoray.annotations.directory_index import DirectoryIndex
from kinoray.storage import StoragePath

KINORAY_EXECUTABLE = Path(sys.executable).with_name("kinoray")


def create_parser(description):
    """Return an argument parser with `description`, whose first argument is `video_directory`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "video_directory",
        metavar="VIDEOS",
        type=Path,
        help="A directory of real videos. Rendered videos decode much faster than camera footage.",
    )
    return parser


def find_videos(directory):
    """Return the absolute paths of the videos under `directory`."""
    return [(directory / entry.path).resolve() for entry in DirectoryIndex(StoragePath.parse(directory)).videos]


def link_videos(videos, directory, count):
    """Fill two class directories under `directory` with `count` symlinks that cycle through `videos`; return them."""
    links = []
    for index in range(count):
        video = videos[index % len(videos)]
        link = directory / "train" / f"class {index % 2}" / f"{index}{video.suffix}"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(video)
        links.append(link)
    return links


def transcode_videos(videos, directory, height, duration_seconds):
    """Write `videos` to `directory` as H.264 with the given `height` and `duration_seconds`, and return the paths.

    Shorter videos loop. Added noise substitutes for the detail that upscaling lacks.
    """
    directory.mkdir()
    for index, video in enumerate(videos):
        command = ["ffmpeg", "-v", "error", "-nostdin", "-stream_loop", "-1", "-i", video]
        command += ["-an", "-t", str(duration_seconds), "-vf", f"scale=-2:{height},noise=alls=3:allf=t"]
        command += ["-c:v", "libx264", "-preset", "veryfast", directory / f"{index}.mp4"]
        subprocess.run(command, check=True)
    return sorted(directory.iterdir())


def run_kinoray(*arguments, cwd=None):
    """Run `kinoray` with `arguments` in `cwd` and return its stdout. If it fails, exit with its stderr."""
    result = subprocess.run([KINORAY_EXECUTABLE, *map(str, arguments)], cwd=cwd, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(result.stderr)
    return result.stdout
