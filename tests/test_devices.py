"""Training and optical flow on every available device.

This file imports neither Ray nor PyAV and uses no shared fixture, so that `make test-gpu` runs on a bare GPU node.
"""

import copy
from dataclasses import dataclass

import cv2
import numpy as np
import pytest
import torch

from kinoray.data.clip_spec import ClipSpec
from kinoray.data.dataset import Dataset
from kinoray.data.schema import IndexEntry, Manifest
from kinoray.data.writer import ShardWriter, publish_dataset
from kinoray.device import WorkerContext
from kinoray.models.base import Stage
from kinoray.models.serialization import get_cpu_state_dict, read_model
from kinoray.models.tsm.config import TSMConfig, TSMTrainConfig
from kinoray.models.tsm.model import TSM
from kinoray.storage import StoragePath
from kinoray.training.checkpoint import TrainState
from kinoray.training.events import Progress
from kinoray.training.trainer import Trainer, TrainJob
from kinoray.video.frame_config import EncodedImage, FrameConfig
from kinoray.video.tvl1 import compute_tvl1_flow

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU; run `make test-gpu`")

CLASSES = ["dark", "bright"]
TOTAL_STEPS = 24  # 12 epochs of 2 steps
INTERRUPTED_STEP = 13  # the first step after the checkpoint of epoch 6


def make_noise_image(seed, size=64):
    return cv2.resize(np.random.default_rng(seed).integers(0, 128, (16, 16, 3), np.uint8), (size, size))


@pytest.fixture(scope="module")
def brightness_dataset(tmp_path_factory):
    """16 training and 8 validation videos of noise, alternately dark and bright."""
    directory = tmp_path_factory.mktemp("brightness")
    (directory / "shards").mkdir()
    writer = ShardWriter("rgb.arrow", directory / "shards/rgb.arrow")
    for index in range(24):
        jpeg = cv2.imencode(".jpg", make_noise_image(index) + 120 * (index % 2))[1].tobytes()
        writer.add_video(str(index), str(index), [EncodedImage("rgb", frame_index, jpeg) for frame_index in range(4)])
    entries = [
        IndexEntry(
            id=video_id,
            labels=[int(video_id) % 2],
            splits=["train" if int(video_id) < 16 else "val"],
            frame_count=4,
            width=64,
            height=64,
            fps=25,
            warning=None,
            rgb=shard_entry.location,
        )
        for video_id, shard_entry in writer.finish().entries.items()
    ]
    manifest = Manifest(
        digest="0",
        source="/",
        annotation_options={},
        frame_config=FrameConfig(),
        sampling="all",
        num_segments=None,
        classes=CLASSES,
        fold_count=1,
        shards={},
        failures=[],
    )
    publish_dataset(StoragePath.parse(directory), manifest, entries)
    return Dataset(directory)


def create_job(dataset, directory, precision):
    """Return a job whose model has new random weights."""
    config = TSMTrainConfig(epochs=12, batch_size=8, accumulate=2, lr=0.02, head_lr=1, precision=precision)
    input_spec = ClipSpec(num_segments=4, crop_size=56, short_side=64)
    model_config = TSMConfig(
        arch="test_resnet", num_classes=2, num_segments=4, non_local=True, temporal_pool=True, dropout=0
    )
    model = TSM(model_config, input_spec, TSM.create_metadata(config, dataset, input_spec))
    return TrainJob.from_stage(Stage(None, config, model, directory), dataset)


@dataclass
class ResumedRun:
    job: TrainJob
    state: TrainState
    resumed_steps: list[int]
    interrupted_weights: dict[str, torch.Tensor]  # both after INTERRUPTED_STEP
    resumed_weights: dict[str, torch.Tensor]


@pytest.fixture(
    scope="module",
    params=[
        ("cpu", "auto"),
        pytest.param(("cuda", "fp32"), marks=requires_gpu),
        pytest.param(("cuda", "bf16"), marks=requires_gpu),
        pytest.param(("cuda", "fp16"), marks=requires_gpu),
    ],
    ids="-".join,
)
def resumed_run(request, brightness_dataset, tmp_path_factory):
    """A run that was interrupted after INTERRUPTED_STEP, and then resumed by a new trainer with a new model."""
    device, precision = request.param
    worker = WorkerContext.initialize(precision, device=torch.device(device))
    directory = StoragePath.parse(tmp_path_factory.mktemp("run"))
    torch.manual_seed(0)

    def interrupt(event):
        if event == Progress(INTERRUPTED_STEP):
            raise KeyboardInterrupt

    interrupted_job = create_job(brightness_dataset, directory, precision)
    with pytest.raises(KeyboardInterrupt):
        Trainer(interrupted_job, worker, interrupt).fit()

    job = create_job(brightness_dataset, directory, precision)
    steps = []
    resumed_weights = {}

    def record(event):
        if isinstance(event, Progress) and event.completed not in steps:
            steps.append(event.completed)
            if event.completed == INTERRUPTED_STEP:
                resumed_weights.update(copy.deepcopy(get_cpu_state_dict(job.model)))

    state = Trainer(job, worker, record).fit()
    return ResumedRun(job, state, steps, get_cpu_state_dict(interrupted_job.model), resumed_weights)


def test_resumed_run_trains_only_the_remaining_steps(resumed_run):
    assert resumed_run.resumed_steps == list(range(INTERRUPTED_STEP, TOTAL_STEPS + 1))


def test_resumed_run_repeats_the_interrupted_step(resumed_run):
    on_gpu = next(resumed_run.job.model.parameters()).is_cuda
    tolerance = 5e-3 if on_gpu else 0  # GPU kernels are not deterministic.
    torch.testing.assert_close(
        resumed_run.resumed_weights, resumed_run.interrupted_weights, atol=tolerance, rtol=tolerance
    )


def test_model_learns_to_separate_the_classes(resumed_run):
    assert resumed_run.state.last["top1"] == 1


def test_saved_model_has_the_same_loss_on_the_cpu(resumed_run):
    model = read_model(resumed_run.job.directory / "last")
    worker = WorkerContext.initialize("fp32", device=torch.device("cpu"))
    validation = resumed_run.job.task.validate(model, worker, heartbeat=lambda: None)
    assert validation.metrics["loss"] == pytest.approx(resumed_run.state.last["loss"], abs=0.02)


@requires_gpu
def test_tvl1_flow_on_the_gpu_matches_the_cpu():
    image = make_noise_image(0, size=128)[..., 0]
    frames = np.array([np.roll(image, 2 * step, axis=1) for step in range(3)])
    assert np.abs(compute_tvl1_flow(frames, "cuda") - compute_tvl1_flow(frames, "cpu")).mean() < 0.01
