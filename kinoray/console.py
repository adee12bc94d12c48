"""Console output. Results go to stdout; messages and progress go to stderr, so `--json` output stays parsable."""

import json
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

# Markup and emoji codes are disabled, so that a class or file named "[red]" or ":cat:" is printed literally.
stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)

PROGRESS_LOG_INTERVAL_SECONDS = 15
SPEED_ESTIMATE_PERIOD_SECONDS = 300


def print_text(text: str = "") -> None:
    """Print `text` to stdout, without wrapping long lines."""
    stdout.print(text, soft_wrap=True)


def print_json(value: object) -> None:
    """Print `value` to stdout as one line of strict JSON, which excludes NaN and infinity."""
    print(json.dumps(value, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> None:
    """Print `rows` under `header` to stdout. The first `text_columns` columns align left and the others right."""
    table = Table(box=None, pad_edge=False)
    for index, column_name in enumerate(header):
        table.add_column(column_name, justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    stdout.print(table)


def print_info(message: str) -> None:
    """Print the informational `message` to stderr."""
    stderr.print(message, soft_wrap=True)


def print_warning(message: str) -> None:
    """Print `message` to stderr with the prefix "Warning: "."""
    stderr.print(Text.assemble(("Warning: ", "yellow"), message), soft_wrap=True)


def print_error(message: str) -> None:
    """Print `message` to stderr with the prefix "Error: "."""
    stderr.print(Text.assemble(("Error: ", "bold red"), message), soft_wrap=True)


def format_command(*arguments: object) -> str:
    """Return the `kinoray` command line with `arguments`, quoted for a shell."""
    return shlex.join(["kinoray", *map(str, arguments)])


def format_size(size_bytes: float) -> str:
    """Return `size_bytes` in decimal megabytes or gigabytes, as in "1.5 GB"."""
    if size_bytes >= 1e9:
        return f"{size_bytes / 1e9:,.1f} GB"
    return f"{size_bytes / 1e6:,.1f} MB"


@contextmanager
def track_progress(description: str, total: int, unit: str, completed: int = 0) -> Iterator[Callable[[float], None]]:
    """Report progress on stderr: as a bar in a terminal, and otherwise as periodic log lines.

    Args:
        description: The label of the operation, such as "Decoding".
        total: The number of units in the whole operation.
        unit: The plural name of the unit, such as "videos" or "steps".
        completed: The number of units that are already complete, when an operation resumes.

    Yields:
        A function that takes the cumulative number of completed units.
    """
    progress = Progress(
        TextColumn(description, markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn(unit, markup=False),
        TimeRemainingColumn(),
        console=stderr,
        transient=True,
        disable=not stderr.is_terminal,
        speed_estimate_period=SPEED_ESTIMATE_PERIOD_SECONDS,
    )
    with progress:
        task_id = progress.add_task(description, total=total, completed=completed)
        last_log_time = time.monotonic()

        def update_progress(completed: float) -> None:
            nonlocal last_log_time
            progress.update(task_id, completed=completed)
            remaining_seconds = progress.tasks[0].time_remaining
            is_log_due = time.monotonic() - last_log_time > PROGRESS_LOG_INTERVAL_SECONDS
            if progress.disable and remaining_seconds and is_log_due:
                remaining_time = timedelta(seconds=remaining_seconds)
                print_info(f"{description}: {int(completed):,} of {total:,} {unit}, {remaining_time} remaining")
                last_log_time = time.monotonic()

        yield update_progress
