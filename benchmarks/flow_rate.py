"""TV-L1 throughput at 340×256, on the GPU if there is one: `python -m benchmarks.flow_rate`."""

import cv2
import numpy as np
import torch

from benchmarks.timing import measure_seconds
from kinoray.console import print_text
from kinoray.video.flow import compute_flow_images
from kinoray.video.frame_config import FrameConfig

PAIR_COUNT = 1000 if torch.cuda.is_available() else 12


def main():
    texture = cv2.resize(np.random.default_rng(0).integers(0, 256, (32, 42), np.uint8), (340, 256))
    jpegs = [cv2.imencode(".jpg", np.roll(texture, 2 * index, 1))[1].tobytes() for index in range(PAIR_COUNT + 1)]

    def compute_flow():
        return list(compute_flow_images(jpegs, FrameConfig(flow="tvl1")))

    slowest, median, fastest = sorted(PAIR_COUNT / measure_seconds(compute_flow) for _ in range(3))
    print_text(f"\nTV-L1, from JPEG to JPEG: {median:,.1f} frame pairs per second ({slowest:,.1f} to {fastest:,.1f}).")


if __name__ == "__main__":
    main()
