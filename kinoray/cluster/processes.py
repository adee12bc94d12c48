"""Helpers for local server processes and their ports.

Processes are terminated by process ID, because `ray stop` would stop every Ray instance on the node.
"""

import socket
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from kinoray.errors import UserError

LOOPBACK_ADDRESS = "127.0.0.1"

_KILL_TIMEOUT_SECONDS = 10
_POLL_INTERVAL_SECONDS = 0.02


def is_process_alive(process: psutil.Process) -> bool:
    """Return whether `process` exists and is not a zombie."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def terminate_processes(processes: Sequence[psutil.Process], grace_period_seconds: float) -> None:
    """Send SIGTERM to `processes`, then SIGKILL to those still alive after `grace_period_seconds`, and wait."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    _wait_for_exit(processes, grace_period_seconds)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    _wait_for_exit(processes, _KILL_TIMEOUT_SECONDS)


def terminate_process_tree(process: psutil.Process, grace_period_seconds: float) -> None:
    """Apply `terminate_processes` with `grace_period_seconds` to `process` and its descendants, if it exists."""
    with suppress(psutil.NoSuchProcess):
        terminate_processes([process, *process.children(recursive=True)], grace_period_seconds)


def _wait_for_exit(processes: Sequence[psutil.Process], timeout_seconds: float) -> None:
    deadline = time.monotonic() + timeout_seconds
    while any(map(is_process_alive, processes)) and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL_SECONDS)


def find_free_port() -> int:
    """Return a TCP port that is currently unused on the loopback interface."""
    with socket.create_server((LOOPBACK_ADDRESS, 0)) as server:
        return server.getsockname()[1]


def check_port_available(port: int, option_name: str) -> None:
    """Raise a `UserError` that names `option_name` if a server cannot bind to `port` on the loopback interface."""
    try:
        socket.create_server((LOOPBACK_ADDRESS, port)).close()
    except (OSError, OverflowError) as error:
        raise UserError(f"Port {port} is in use or unavailable. Set {option_name} to a different port.") from error


def is_port_open(port: int) -> bool:
    """Return whether a server accepts connections at `port` on the loopback interface."""
    with socket.socket() as client:
        return client.connect_ex((LOOPBACK_ADDRESS, port)) == 0
