"""TSM ResNet-50 on 8×224×224 clips, against plain eager PyTorch: `python -m benchmarks.step`. It needs no Ray."""

from contextlib import ExitStack
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks import plain_tsm
from benchmarks.timing import compare_benchmarks, isolate_benchmark, measure_seconds
from kinoray.device import WorkerContext, get_default_device, get_fastest_precision
from kinoray.models.layers import get_batch_norms
from kinoray.models.tsm.config import TSMConfig, TSMTrainConfig
from kinoray.models.tsm.model import TSM
from kinoray.storage import StoragePath
from kinoray.training.trainer import Trainer, TrainJob

DEVICE = get_default_device()
BATCH_SIZE = 16 if DEVICE.type == "cuda" else 2
NUM_CLASSES = 400
LEARNING_RATE = 0.001

TRAINING = "training"
PARTIAL_BATCH_NORM = "training, partial BN"
INFERENCE = "inference"


class CrossEntropyTask:
    """The only part of a task that `Trainer.train_step` uses, so that the benchmark needs no dataset."""

    def compute_loss(self, logits, labels):
        return {"loss": F.cross_entropy(logits, labels, reduction="none")}


def create_baseline_step(mode, use_autocast):
    """Return a function that runs one step of `mode` with the plain model."""
    model = plain_tsm.create_model("resnet50", NUM_CLASSES).to(DEVICE).train(mode != INFERENCE)
    if mode == PARTIAL_BATCH_NORM:
        for batch_norm in list(get_batch_norms(model).values())[1:]:
            batch_norm.requires_grad_(False).eval()
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, momentum=0.9, weight_decay=1e-4)
    frames = torch.randn(BATCH_SIZE * plain_tsm.NUM_SEGMENTS, 3, 224, 224).to(DEVICE)
    labels = torch.arange(BATCH_SIZE).to(DEVICE)

    def compute_logits():
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=use_autocast):
            return model(frames).unflatten(0, (-1, plain_tsm.NUM_SEGMENTS)).mean(1)

    def train_step():
        F.cross_entropy(compute_logits(), labels).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 20)
        optimizer.step()
        optimizer.zero_grad()

    return torch.no_grad()(compute_logits) if mode == INFERENCE else train_step


def create_kinoray_step(mode, precision):
    """Return a function that runs one step of `mode` with kinoray's model and trainer, at `precision`."""
    worker = WorkerContext.initialize(precision)
    model = TSM(TSMConfig(arch="resnet50", num_classes=NUM_CLASSES)).to(DEVICE).train(mode != INFERENCE)
    if mode == PARTIAL_BATCH_NORM:
        for batch_norm in list(get_batch_norms(model).values())[1:]:
            model.freeze(batch_norm)
    clips = torch.randint(256, (BATCH_SIZE, plain_tsm.NUM_SEGMENTS, 224, 224, 3), dtype=torch.uint8).to(DEVICE)
    labels = torch.arange(BATCH_SIZE).to(DEVICE)

    def compute_logits():
        with torch.inference_mode(), worker.autocast():
            return model(clips)

    if mode == INFERENCE:
        return compute_logits
    config = TSMTrainConfig(batch_size=BATCH_SIZE, head_lr=1)
    job = TrainJob(config, model, CrossEntropyTask(), StoragePath.parse("unused"))
    return partial(Trainer(job, worker).train_step, {"clips": clips}, labels, LEARNING_RATE)


def create_benchmark(create_step, *arguments):
    """Return a benchmark of the step `create_step(*arguments)`, which waits until the device has finished."""
    run_step = create_step(*arguments)

    def run_synchronized_step():
        run_step()
        torch.get_device_module(DEVICE).synchronize()

    return partial(measure_seconds, run_synchronized_step)


def compare_steps(mode):
    """Print the comparison for `mode`, in float32 and in the device's fastest precision."""
    with ExitStack() as stack:

        def start_benchmark(create_step, argument):
            return stack.enter_context(isolate_benchmark(create_benchmark, create_step, mode, argument))

        baselines = {"plain eager fp32": start_benchmark(create_baseline_step, False)}
        if DEVICE.type == "cuda":
            baselines["plain eager, autocast"] = start_benchmark(create_baseline_step, True)
        precisions = dict.fromkeys(["fp32", get_fastest_precision(DEVICE)])
        candidates = {precision: start_benchmark(create_kinoray_step, precision) for precision in precisions}
        compare_benchmarks(f"{mode}: {BATCH_SIZE} clips on {DEVICE}", candidates, baselines)


def main():
    for mode in (TRAINING, PARTIAL_BATCH_NORM, INFERENCE):
        compare_steps(mode)


if __name__ == "__main__":
    main()
