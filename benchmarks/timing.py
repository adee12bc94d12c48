"""Times implementations in interleaved rounds, so that a burst of load on the host slows all of them alike.

A benchmark is a function without arguments that does its work once and returns the elapsed seconds.
"""

import multiprocessing
import os
import statistics
import time
from contextlib import contextmanager, suppress

from kinoray.console import print_table, print_text

UNITS_PER_SECOND = {"s": 1, "ms": 1000}


def measure_seconds(function):
    """Call `function` once, and return the elapsed wall-clock seconds."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


@contextmanager
def isolate_benchmark(create_benchmark, *arguments):
    """Yield a benchmark that runs `create_benchmark(*arguments)`, already warmed up, in a separate process.

    kinoray's allocator settings apply to a whole process, so a baseline must not share one with kinoray.
    """
    context = multiprocessing.get_context("spawn")
    connection, child_connection = context.Pipe()
    process = context.Process(target=_serve_benchmark, args=(child_connection, create_benchmark, arguments))
    process.start()
    child_connection.close()

    def run_benchmark():
        connection.send(None)
        return connection.recv()

    try:
        run_benchmark()
        yield run_benchmark
    finally:
        connection.close()
        process.join()


def compare_benchmarks(title, candidates, baselines, *, rounds=5, unit="ms", warm_up=True):
    """Print the median time of each candidate and baseline, and the median and range of their ratio.

    Args:
        title: The heading of the table.
        candidates: kinoray's benchmarks, by name.
        baselines: The benchmarks to compare with, by name.
        rounds: The number of timed rounds, unless the environment variable ROUNDS is set.
        unit: "s" or "ms".
        warm_up: Whether an untimed round comes first.
    """
    benchmarks = baselines | candidates
    if warm_up:
        for benchmark in benchmarks.values():
            benchmark()
    durations = {name: [] for name in benchmarks}
    for _ in range(int(os.environ.get("ROUNDS", rounds))):
        for name, benchmark in benchmarks.items():
            durations[name].append(benchmark())

    medians = {name: f"{statistics.median(values) * UNITS_PER_SECOND[unit]:.2f}" for name, values in durations.items()}
    rows = []
    for candidate in candidates:
        for baseline in baselines:
            pairs = zip(durations[baseline], durations[candidate], strict=True)
            ratios = [baseline_seconds / candidate_seconds for baseline_seconds, candidate_seconds in pairs]
            speedup = f"{statistics.median(ratios):.2f}×"
            speedup_range = f"{min(ratios):.2f} to {max(ratios):.2f}"
            rows.append((candidate, baseline, medians[candidate], medians[baseline], speedup, speedup_range))
    print_text(f"\n{title}")
    print_table(["kinoray", "baseline", unit, f"baseline {unit}", "ratio", "range"], rows, text_columns=2)


def _serve_benchmark(connection, create_benchmark, arguments):
    benchmark = create_benchmark(*arguments)
    with suppress(EOFError):  # the parent has closed the connection
        while True:
            connection.recv()
            connection.send(benchmark())
