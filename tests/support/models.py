"""Small untrained models, and test cases that cover many option combinations."""

import itertools
import random

import torch

from kinoray.data.chunk_spec import ChunkSpec
from kinoray.models.base import ModelMetadata
from kinoray.models.layers import get_batch_norms
from kinoray.models.two_stream.config import STREAM_INPUTS, TwoStreamConfig
from kinoray.models.two_stream.model import TwoStream
from kinoray.video.frame_config import FrameConfig
from tests.support.training import make_config

TINY_FUSION_OPTIONS = {
    "arch": "test_resnet",
    "weights": "none",
    "crop_size": 40,
    "num_chunks": 3,
    "stream_chunks": 1,
    "batch_size": 4,
    "epochs": 1,
    "precision": "fp32",
}


def make_fusion_config(dataset, out, **overrides):
    return make_config("fusion", dataset, out, **TINY_FUSION_OPTIONS | overrides)


def create_random_clips(*shape):
    """Return uniformly random uint8 pixels of `shape`."""
    return torch.randint(256, shape, dtype=torch.uint8)


def count_parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


@torch.no_grad()
def calibrate_model(model, *inputs):
    """Return the untrained `model` in eval mode, changed so that its outputs depend noticeably on its inputs.

    Its BatchNorm layers take their statistics from `inputs`, and no layer keeps a zero initialization.
    """
    for norm in get_batch_norms(model).values():
        norm.momentum = 1
        norm.weight.fill_(1)
    if model.task.name == "classification":
        for layer in model.get_head_layers():
            for parameter in layer.parameters():
                parameter.normal_(std=0.05)
    model.train()(*inputs)
    return model.eval()


def create_two_stream_model(**overrides):
    """Return a calibrated two-stream model for the `dataset` fixture. `overrides` are fields of `TwoStreamConfig`."""
    torch.manual_seed(0)
    defaults = {
        "spatial": "test_resnet",
        "temporal": "test_resnet",
        "crop_size": 40,
        "fusion": "conv",
        "fuse_at": ("relu5",),
        "over_time": "3d-conv",
    }
    config = TwoStreamConfig(num_classes=4, **defaults | overrides)
    input_spec = ChunkSpec(
        streams=[STREAM_INPUTS[stream_name] for stream_name in config.tower_archs],
        num_chunks=3,
        crop_size=config.crop_size,
        short_side=config.crop_size + 8,
        test_flips=False,
    )
    model = TwoStream(config, input_spec, ModelMetadata(FrameConfig(flow="dis"), ["down", "left", "right", "up"]))
    inputs = [create_random_clips(2, 3, *frame_shape) for _, *frame_shape in input_spec.input_shapes.values()]
    return calibrate_model(model, *inputs)


def generate_pairwise_cases(options, is_valid):
    """Return few cases that together contain every valid pair of values of two `options`.

    `options` maps each name to its values, and `is_valid` tells whether a case, a dict of one value per name, can run.
    """
    rng = random.Random(0)
    random_cases = ({name: rng.choice(values) for name, values in options.items()} for _ in range(3000))
    candidates = [(case, set(itertools.combinations(case.items(), 2))) for case in random_cases if is_valid(case)]
    uncovered_pairs = set().union(*(pairs for _, pairs in candidates))
    cases = []
    while uncovered_pairs:
        case, pairs = max(candidates, key=lambda candidate: len(candidate[1] & uncovered_pairs))
        uncovered_pairs -= pairs
        cases.append(case)
    return cases
