"""Command latency, scaling to two workers, and memory growth: `python -m benchmarks.commands VIDEOS [PART…]`."""

import json
import os
import statistics
import subprocess
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from benchmarks.timing import compare_benchmarks, measure_seconds
from benchmarks.videos import KINORAY_EXECUTABLE, create_parser, find_videos, link_videos, run_kinoray
from kinoray.cluster.processes import find_free_port
from kinoray.console import print_table, print_text
from kinoray.storage import StoragePath
from kinoray.training.checkpoint import CheckpointStore

PARTS = ("latency", "scaling", "memory")
TINY_MODEL_OPTIONS = "--arch test_resnet --weights none --crop-size 32 --num-segments 4 --batch-size 4"
SCALING_OPTIONS = {
    "the preset small": "--steps-per-epoch 20 --log-every 5",
    "ResNet-50 at 224": "--preset ssv2 --batch-size 8 --steps-per-epoch 4 --log-every 2",
}
MEMORY_EPOCHS = 20
MEMORY_STEPS_PER_EPOCH = 200


def train_tsm(scratch_directory, options):
    """Train with the command-line `options` in a new directory under `scratch_directory`, and return that directory."""
    run_directory = tempfile.mkdtemp(dir=scratch_directory)
    run_kinoray("train", "tsm", "--out", run_directory, *options.split(), cwd=scratch_directory)
    return run_directory


def measure_latency(scratch_directory, video_path):
    """Print the duration of commands that do almost no work. `predict` runs on `video_path`."""
    one_step = "--epochs 1 --steps-per-epoch 1"
    run_directory = train_tsm(scratch_directory, f"--weights none {one_step}")
    misspelled_command = [KINORAY_EXECUTABLE, "train", "tsm", "--epohcs", "1"]
    commands = {
        "kinoray --help": partial(run_kinoray, "--help"),
        "a misspelled option": partial(subprocess.run, misspelled_command, capture_output=True),
        "predict one video": partial(run_kinoray, "predict", run_directory, video_path, cwd=scratch_directory),
        "train one tiny step": partial(train_tsm, scratch_directory, f"{TINY_MODEL_OPTIONS} {one_step}"),
    }
    rows = []
    for name, run_command in commands.items():
        fastest, median, slowest = sorted(measure_seconds(run_command) for _ in range(3))
        rows.append((name, f"{median:.2f}", f"{fastest:.2f} to {slowest:.2f}"))
    print_text("\nWhole commands, on a running cluster")
    print_table(["", "s", "range"], rows)


def measure_scaling(scratch_directory, model_name, options):
    """Print the speedup of two one-core workers over one, for a training with the command-line `options`."""
    data_wait_fractions = []

    def measure_seconds_per_clip(worker_count):
        worker_options = f"--num-workers {worker_count} --cpus-per-worker 1"
        run_directory = train_tsm(scratch_directory, f"{options} {worker_options} --weights none --epochs 1")
        curves = CheckpointStore(StoragePath.parse(run_directory)).read_state().curves
        points = [point for point in curves if "data_wait" in point][1:]  # the first includes the warm-up
        data_wait_fractions.extend(point["data_wait"] for point in points)
        return 1 / statistics.median(point["clips_per_second"] for point in points)

    compare_benchmarks(
        f"One training clip of {model_name}",
        candidates={"two one-core workers": partial(measure_seconds_per_clip, 2)},
        baselines={"one worker": partial(measure_seconds_per_clip, 1)},
        rounds=2,
        warm_up=False,
    )
    print_text(f"Waiting for data: {statistics.mean(data_wait_fractions):.2%} of the time.")


def measure_memory(scratch_directory):
    """Print the resident memory of the worker and the driver at three points of a long training."""
    command = [KINORAY_EXECUTABLE, "train", "tsm", "--out", "long", *TINY_MODEL_OPTIONS.split()]
    command += ["--epochs", str(MEMORY_EPOCHS), "--steps-per-epoch", str(MEMORY_STEPS_PER_EPOCH)]
    driver = psutil.Popen(command, cwd=scratch_directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    head = psutil.Process(json.loads(run_kinoray("cluster", "status", "--json"))["pid"])
    samples = []
    while driver.poll() is None:
        time.sleep(1)
        with suppress(psutil.Error, StopIteration):
            processes = head.children(recursive=True)
            worker = next(process for process in processes if "RayTrainWorker" in " ".join(process.cmdline()))
            samples.append((worker.memory_info().rss, driver.memory_info().rss))

    rows = []
    for fraction in (0.3, 0.6, 0.9):
        worker_bytes, driver_bytes = samples[int(fraction * len(samples))]
        rows.append((f"{fraction:.0%}", f"{worker_bytes / 1e6:,.0f}", f"{driver_bytes / 1e6:,.0f}"))
    print_text(f"\nResident memory over {MEMORY_EPOCHS * MEMORY_STEPS_PER_EPOCH:,} steps")
    print_table(["after", "worker MB", "driver MB"], rows)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS, help="The parts to run. By default, all of them.")
    arguments = parser.parse_args()
    parts = arguments.parts or PARTS
    videos = find_videos(arguments.video_directory)

    with tempfile.TemporaryDirectory() as directory:
        scratch_directory = Path(directory)
        link_videos(videos, scratch_directory / "data/videos", 32)
        os.environ["HOME"] = directory  # so that the commands use a private cluster
        run_kinoray("cluster", "up", "--dashboard-port", find_free_port(), cwd=scratch_directory)
        try:
            run_kinoray("preprocess", cwd=scratch_directory)
            if "latency" in parts:
                measure_latency(scratch_directory, videos[0])
            if "scaling" in parts:
                for model_name, options in SCALING_OPTIONS.items():
                    measure_scaling(scratch_directory, model_name, options)
            if "memory" in parts:
                measure_memory(scratch_directory)
        finally:
            run_kinoray("cluster", "down")


if __name__ == "__main__":
    main()
