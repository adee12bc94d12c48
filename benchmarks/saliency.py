"""Saliency maps against the plain network, and their metrics against plain NumPy: `python -m benchmarks.saliency`.

Both networks process the same JPEG frames. Timing starts after the first frames, whose windows share no work. It needs
no Ray.
"""

from collections import deque
from contextlib import ExitStack
from itertools import count, islice

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.video import S3D

from benchmarks import plain_metrics
from benchmarks.timing import compare_benchmarks, isolate_benchmark, measure_seconds
from kinoray.data.gaze import Fixations
from kinoray.device import WorkerContext, get_default_device, get_fastest_precision
from kinoray.models.tased.config import TASEDConfig
from kinoray.models.tased.model import TASED
from kinoray.tasks.saliency import postprocess_map, predict_raw_maps
from kinoray.tasks.saliency_metrics import SaliencyMap, compute_metrics

DEVICE = get_default_device()
CONFIG = TASEDConfig(num_frames=32, height=224, width=384)
MAPS_PER_ROUND = 64 if DEVICE.type == "cuda" else 4
SKIPPED_FRAME_COUNT = 36
METRIC_REPETITIONS = 20
MAP_SIZE = (640, 360)
STORED_SIZE = (455, 256)


def generate_jpegs():
    """Return an endless iterator over the JPEG frames of a moving texture."""
    texture = cv2.resize(np.random.default_rng(0).integers(0, 256, (32, 56, 3), np.uint8), STORED_SIZE)
    return (cv2.imencode(".jpg", np.roll(texture, index, 1))[1].tobytes() for index in count())


def generate_baseline_maps():
    """Yield raw maps from torchvision's S3D, torch's pooling and unpooling, and the decoder, one window at a time."""
    tased = TASED(CONFIG).to(memory_format=torch.contiguous_format)
    encoder, decoder, head = nn.ModuleList([S3D().features, tased.decoder, tased.head]).eval().to(DEVICE)
    pool_options = {"kernel_size": (1, 3, 3), "stride": (1, 2, 2), "padding": (0, 1, 1)}

    @torch.no_grad()
    def predict_window(clip):
        stem_features = encoder[:4](clip)
        middle_features = encoder[4:7](stem_features)
        features = F.max_pool3d(encoder[7:13](middle_features), (2, 1, 1))
        features, indices = F.max_pool3d(features, (1, 2, 2), return_indices=True)
        features = F.max_unpool3d(decoder[0](encoder[14:](features)), indices, (1, 2, 2))
        for stage, encoder_features in ((decoder[1], middle_features), (decoder[2], stem_features)):
            auxiliary_features = F.max_pool3d(encoder_features, (4, 1, 1))
            _, indices = F.max_pool3d(auxiliary_features, **pool_options, return_indices=True)
            output_size = auxiliary_features.shape[2:]
            features = F.max_unpool3d(stage(features), indices, **pool_options, output_size=output_size)
        return head(decoder[3](features)).sigmoid()[0, 0, 0].cpu().numpy()

    window = deque(maxlen=CONFIG.num_frames)
    for jpeg in generate_jpegs():
        frame = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB)
        window.append(cv2.resize(frame, (CONFIG.width, CONFIG.height)))
        if len(window) == CONFIG.num_frames:
            clip = torch.from_numpy(np.stack(window)).to(DEVICE) / 127.5 - 1
            yield predict_window(clip.permute(3, 0, 1, 2)[None].contiguous())


def generate_kinoray_maps(precision):
    """Return an iterator over raw maps at `precision`, computed as `kinoray predict` does."""
    worker = WorkerContext.initialize(precision)
    model = TASED(CONFIG).eval().optimize_for_inference().to(DEVICE)
    predictor = model.create_window_predictor()
    raw_maps = predict_raw_maps(predictor, model.get_input_spec(), generate_jpegs(), STORED_SIZE, "synthetic", worker)
    return islice(raw_maps, SKIPPED_FRAME_COUNT, None)


def create_map_benchmark(generate_maps, *arguments):
    """Return a benchmark of one postprocessed map from `generate_maps(*arguments)`."""
    raw_maps = generate_maps(*arguments)

    def compute_maps():
        return [postprocess_map(raw_map, MAP_SIZE) for raw_map in islice(raw_maps, MAPS_PER_ROUND)]

    return lambda: measure_seconds(compute_maps) / MAPS_PER_ROUND


def compare_maps():
    """Print the comparison of the networks, in float32 and in the device's fastest precision."""
    with ExitStack() as stack:

        def start_benchmark(*arguments):
            return stack.enter_context(isolate_benchmark(create_map_benchmark, *arguments))

        baselines = {"plain fp32, window by window": start_benchmark(generate_baseline_maps)}
        precisions = dict.fromkeys(["fp32", get_fastest_precision(DEVICE)])
        candidates = {precision: start_benchmark(generate_kinoray_maps, precision) for precision in precisions}
        title = f"One map at {CONFIG.num_frames}×{CONFIG.height}×{CONFIG.width} on {DEVICE}"
        compare_benchmarks(title, candidates, baselines, warm_up=False)


def sample_fixation_mask(fixation_count, rng):
    """Return a boolean mask with `fixation_count` clustered pixels."""
    density = cv2.resize(rng.random((9, 16)), MAP_SIZE) ** 8 * rng.random(MAP_SIZE[::-1])
    return density >= np.sort(density, None)[-fixation_count]


def blur_fixation_mask(mask, sigma):
    """Return the uint8 saliency map of `mask`, blurred by `sigma` pixels."""
    blurred = cv2.GaussianBlur(np.float32(mask), (0, 0), sigma)
    return np.uint8(blurred / blurred.max() * 255)


def compare_metrics(fixation_count):
    """Print the comparison of the six metrics, on a frame with `fixation_count` fixated pixels."""
    rng = np.random.default_rng(0)
    fixation_mask = sample_fixation_mask(fixation_count, rng)
    negative_mask = sample_fixation_mask(10 * fixation_count, rng)
    target = blur_fixation_mask(fixation_mask, 12.74)
    prediction = blur_fixation_mask(negative_mask, 30)
    fixations = Fixations.from_mask(fixation_mask).points
    negatives = Fixations.from_mask(negative_mask).points

    def run_kinoray_metrics():
        for _ in range(METRIC_REPETITIONS):
            compute_metrics(SaliencyMap(prediction), SaliencyMap(target), fixations, negatives)

    def run_baseline_metrics():
        for _ in range(METRIC_REPETITIONS):
            plain_metrics.compute_metrics(prediction, target, fixation_mask, negative_mask, rng)

    compare_benchmarks(
        f"Six metrics of one 640×360 frame with {fixation_count} fixated pixels",
        candidates={"metrics": lambda: measure_seconds(run_kinoray_metrics) / METRIC_REPETITIONS},
        baselines={"plain NumPy": lambda: measure_seconds(run_baseline_metrics) / METRIC_REPETITIONS},
    )


def main():
    compare_maps()
    for fixation_count in (17, 200):
        compare_metrics(fixation_count)


if __name__ == "__main__":
    main()
