"""kinoray's TV-L1 against OpenCV's, on one core: `python -m benchmarks.flow VIDEOS PYTHON`.

PYTHON is the interpreter of an environment with opencv-contrib-python-headless, which conflicts with kinoray's OpenCV.
"""

import math
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch

from benchmarks.timing import measure_seconds
from benchmarks.videos import create_parser, find_videos
from kinoray.console import print_table
from kinoray.storage import StoragePath
from kinoray.video.files import VideoSource
from kinoray.video.flow import compute_dis_flow
from kinoray.video.frame_config import EncodedImage, FrameConfig
from kinoray.video.frames import decode_frames
from kinoray.video.tvl1 import compute_tvl1_flow

MAX_VIDEO_COUNT = 8
COLUMN_FORMATS = {"motion px": ".3f", "difference px": ".3f", "OpenCV ms": ".0f", "tvl1 ms": ".0f", "dis ms": ".0f"}

# Replaces the frame pair in a .npy file with its flow field, and prints the elapsed seconds.
OPENCV_SCRIPT = """
import sys, time, cv2, numpy as np
cv2.setNumThreads(1)
first, second = np.load(sys.argv[1])
start_time = time.perf_counter()
flow = cv2.optflow.DualTVL1OpticalFlow_create().calc(first, second, None)
print(time.perf_counter() - start_time)
np.save(sys.argv[1], flow.transpose(2, 0, 1))
"""


def decode_middle_frames(video_path):
    """Return two consecutive grayscale frames from the middle of `video_path`, as they would be stored."""
    source = VideoSource(StoragePath.parse(video_path))
    items = decode_frames(source, FrameConfig(), lambda count: [count // 2, count // 2 + 1])
    jpegs = [item.data for item in items if isinstance(item, EncodedImage)]
    return np.array([cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_GRAYSCALE) for jpeg in jpegs])


def compute_opencv_flow(frames, interpreter):
    """Return OpenCV's flow field for the two `frames` and its elapsed seconds, from a process of `interpreter`."""
    with tempfile.TemporaryDirectory() as directory:
        array_path = Path(directory, "array.npy")
        np.save(array_path, frames)
        elapsed_seconds = float(subprocess.check_output([interpreter, "-c", OPENCV_SCRIPT, array_path]))
        return np.load(array_path), elapsed_seconds


def measure_frame_pair(frames, interpreter):
    """Return the values of `COLUMN_FORMATS` for the two `frames`."""
    opencv_flow, opencv_seconds = compute_opencv_flow(frames, interpreter)
    return [
        np.linalg.norm(opencv_flow, axis=0).mean(),
        np.linalg.norm(compute_tvl1_flow(frames)[0] - opencv_flow, axis=0).mean(),
        1000 * opencv_seconds,
        1000 * measure_seconds(partial(compute_tvl1_flow, frames)),
        1000 * measure_seconds(partial(compute_dis_flow, frames)),
    ]


def main():
    parser = create_parser(__doc__)
    parser.add_argument("interpreter", metavar="PYTHON", help="An interpreter with opencv-contrib-python-headless.")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)

    videos = find_videos(arguments.video_directory)
    results = {}
    for index, video in enumerate(videos[:: math.ceil(len(videos) / MAX_VIDEO_COUNT)], start=1):
        results[index] = measure_frame_pair(decode_middle_frames(video), arguments.interpreter)
    results["mean"] = np.mean(list(results.values()), axis=0)
    rows = [[name, *map(format, values, COLUMN_FORMATS.values())] for name, values in results.items()]
    print_table(["pair", *COLUMN_FORMATS], rows)


if __name__ == "__main__":
    main()
