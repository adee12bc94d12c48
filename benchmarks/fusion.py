"""The two-stream 20-prediction test of one video, against plain eager PyTorch: `python -m benchmarks.fusion [ARCH…]`.

Both read the same clips from the same JPEG images: 180 frames of 340×256, which is typical of UCF101. It needs no Ray.
"""

import sys
from contextlib import ExitStack
from functools import partial

import cv2
import numpy as np
import torch

from benchmarks.timing import compare_benchmarks, isolate_benchmark, measure_seconds
from kinoray.data.chunk_spec import ChunkSpec
from kinoray.data.input_spec import TestProtocol
from kinoray.data.transforms import flip_horizontally
from kinoray.device import WorkerContext, get_default_device, get_fastest_precision
from kinoray.models.two_stream.config import TwoStreamConfig
from kinoray.models.two_stream.model import TwoStream

DEVICE = get_default_device()
FRAME_COUNT = 180
TEST_CLIP_COUNT = 10  # each is also flipped


class SyntheticVideo:
    """A `VideoReader` that returns one JPEG image for every frame, and another for every flow plane."""

    id = "synthetic"
    size = (340, 256)

    def __init__(self):
        texture = cv2.resize(np.random.default_rng(0).integers(0, 256, (32, 42, 3), np.uint8), self.size)
        self._jpegs = {"rgb": cv2.imencode(".jpg", texture)[1], "flow": cv2.imencode(".jpg", texture[..., 0])[1]}

    def get_length(self, stream):
        return FRAME_COUNT - 1 if stream == "flow" else FRAME_COUNT

    def read_images(self, stream, indices):
        return [self._jpegs[stream]] * len(indices)


def create_baseline_predictor(model, video):
    """Return a function that runs `model` on one test clip of `video` at a time, in channels-first memory."""

    def convert_to_channels_first(_module, _inputs, pixels):
        return pixels.movedim(-1, 1).contiguous().movedim(1, -1)

    model.to(memory_format=torch.contiguous_format)
    for normalization in model.normalize.values():
        normalization.register_forward_hook(convert_to_channels_first)

    @torch.no_grad()
    def predict_logits():
        spec = model.get_input_spec()
        logits = []
        for centers in spec.get_test_centers(video.get_length("rgb")):
            clip = {stream: spec.render_whole_frames(video, stream, centers) for stream in spec.streams}
            for _ in range(2):
                logits.append(model(*(torch.from_numpy(frames[None]).to(DEVICE) for frames in clip.values())))
                for stream, frames in clip.items():
                    for frame in frames:
                        flip_horizontally(frame, stream)
        return torch.cat(logits).mean(0).cpu()

    return predict_logits


def create_kinoray_predictor(model, video, precision):
    """Return a function that scores `video` with `model` at `precision`, as `kinoray evaluate` does."""
    worker = WorkerContext.initialize(precision)
    return lambda: list(model.predict_logits([video], worker))


def create_benchmark(arch, create_predictor, *arguments):
    """Return a benchmark of two `arch` towers under `create_predictor`. Its first call warms up on a single clip."""
    config = TwoStreamConfig(
        num_classes=101, spatial=arch, temporal=arch, fusion="conv", fuse_at=["relu5"], over_time="3d-conv"
    )
    model = TwoStream(config, ChunkSpec()).eval().to(DEVICE)
    measure_prediction = partial(measure_seconds, create_predictor(model, SyntheticVideo(), *arguments))

    def run_benchmark():
        elapsed_seconds = measure_prediction()
        model.set_test_protocol(TestProtocol(test_clips=TEST_CLIP_COUNT))
        return elapsed_seconds

    return run_benchmark


def compare_predictions(arch):
    """Print the comparison for two `arch` towers, in float32 and in the device's fastest precision."""
    with ExitStack() as stack:

        def start_benchmark(*arguments):
            return stack.enter_context(isolate_benchmark(create_benchmark, arch, *arguments))

        baselines = {"plain eager fp32, clip by clip": start_benchmark(create_baseline_predictor)}
        precisions = dict.fromkeys(["fp32", get_fastest_precision(DEVICE)])
        candidates = {precision: start_benchmark(create_kinoray_predictor, precision) for precision in precisions}
        title = f"{2 * TEST_CLIP_COUNT} predictions by two {arch} towers on {DEVICE}"
        compare_benchmarks(title, candidates, baselines, rounds=2, unit="s", warm_up=False)


def main():
    for arch in sys.argv[1:] or ["resnet18", "vgg16"]:
        compare_predictions(arch)


if __name__ == "__main__":
    main()
