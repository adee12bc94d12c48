"""End to end, from raw videos to a trained model: `python -m benchmarks.whole VIDEOS [SEEDS]`.

VIDEOS contains train/<class> and val/<class>. kinoray runs with its defaults, except for the seed.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from functools import partial

from benchmarks.timing import compare_benchmarks, measure_seconds
from benchmarks.videos import create_parser, run_kinoray
from kinoray.console import print_text


def train_with_kinoray(video_directory, scratch_directory, seed):
    """Preprocess `video_directory` and train in `scratch_directory`, and return the last epoch's top-1."""
    run_kinoray("preprocess", video_directory, cwd=scratch_directory)
    summary = json.loads(run_kinoray("train", "tsm", "--seed", seed, "--json", cwd=scratch_directory))
    return summary["last"]["top1"]


def train_baseline(video_directory, scratch_directory, seed):
    """Run `benchmarks.plain_tsm` on `video_directory`, with frames in `scratch_directory`, and return its top-1."""
    command = [sys.executable, "-m", "benchmarks.plain_tsm", video_directory, scratch_directory, str(seed)]
    return float(subprocess.check_output(command))


def main():
    parser = create_parser(__doc__)
    parser.add_argument("seed_count", metavar="SEEDS", type=int, nargs="?", default=3, help="The number of seeds.")
    arguments = parser.parse_args()
    video_directory = arguments.video_directory.resolve()
    accuracies = {"kinoray": [], "baseline": []}

    def measure_training(name, train):
        seed = len(accuracies[name])
        with tempfile.TemporaryDirectory() as scratch_directory:
            return measure_seconds(lambda: accuracies[name].append(train(video_directory, scratch_directory, seed)))

    compare_benchmarks(
        "From videos to a model",
        candidates={"preprocess, train tsm": partial(measure_training, "kinoray", train_with_kinoray)},
        baselines={"ffmpeg, PIL, eager torch": partial(measure_training, "baseline", train_baseline)},
        rounds=arguments.seed_count,
        unit="s",
        warm_up=False,
    )
    for name, values in accuracies.items():
        print_text(f"Top-1, {name}: {statistics.mean(values):.1%} ({', '.join(f'{value:.1%}' for value in values)})")


if __name__ == "__main__":
    main()
