"""The single-node Ray cluster of `kinoray cluster up`, which outlives the command that starts it."""

import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import psutil

from kinoray.cluster.environment import (
    USER_HOME_VARIABLE,
    WORKING_DIRECTORY_VARIABLE,
    build_local_ray_environment,
    get_shell_safe_interpreter,
    get_state_directory,
)
from kinoray.cluster.processes import (
    LOOPBACK_ADDRESS,
    check_port_available,
    find_free_port,
    is_process_alive,
    terminate_process_tree,
)
from kinoray.errors import UserError

START_TIMEOUT_SECONDS = 120

_STOP_GRACE_PERIOD_SECONDS = 3
_START_TIME_TOLERANCE_SECONDS = 5


@dataclass(frozen=True)
class Head:
    """The record of a head node that `start_head` started."""

    pid: int  # Of `ray start --block`, the ancestor of all of the cluster's processes.
    started_at: float  # The creation time of that process, which distinguishes it from a later one with the same PID.
    address: str
    dashboard_url: str
    working_directory: str

    def to_json(self) -> dict[str, Any]:
        """Return the stored form, which is also part of the output of `kinoray cluster --json`."""
        return {
            "pid": self.pid,
            "started_at": self.started_at,
            "address": self.address,
            "dashboard": self.dashboard_url,
            "folder": self.working_directory,
        }

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        """Return the head that `record`, a result of `to_json`, describes."""
        return cls(
            pid=record["pid"],
            started_at=record["started_at"],
            address=record["address"],
            dashboard_url=record["dashboard"],
            working_directory=record["folder"],
        )


def get_running_head() -> Head | None:
    """Return the head that `start_head` started on this node, or None if it is not running."""
    try:
        head = Head.from_json(json.loads(_get_record_path().read_text()))
        process = psutil.Process(head.pid)
        is_same_process = abs(process.create_time() - head.started_at) < _START_TIME_TOLERANCE_SECONDS
    except FileNotFoundError, psutil.NoSuchProcess:
        return None
    return head if is_same_process and is_process_alive(process) else None


def start_head(dashboard_port: int) -> Head:
    """Start a head node on loopback with its dashboard at `dashboard_port`, and return its record once it is ready.

    Raises:
        UserError: If `dashboard_port` is unavailable, or Ray does not start within `START_TIMEOUT_SECONDS`.
    """
    check_port_available(dashboard_port, "--dashboard-port")
    # -P keeps the working directory off `sys.path`, so that the user's files cannot shadow a module.
    ray_command = [get_shell_safe_interpreter(), "-P", "-m", "ray.scripts.scripts"]
    subprocess.run([*ray_command, "get-auth-token", "--generate"], capture_output=True, check=True)

    environment = _build_head_environment()
    port = find_free_port()
    log_path = _get_record_path().with_suffix(".log")
    with log_path.open("w") as log_file:
        process = psutil.Popen(
            [*ray_command, "start", *_build_start_arguments(port, dashboard_port)],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            start_new_session=True,
        )
    head = Head(
        pid=process.pid,
        started_at=process.create_time(),
        address=f"{LOOPBACK_ADDRESS}:{port}",
        dashboard_url=f"http://{LOOPBACK_ADDRESS}:{dashboard_port}",
        working_directory=os.getcwd(),
    )
    _get_record_path().write_text(json.dumps(head.to_json()))
    try:
        _wait_until_started(process, log_path)
    except BaseException:
        stop_head()
        raise
    return head


def stop_head() -> None:
    """Stop the head that `start_head` started, if it is running, and delete its record."""
    if head := get_running_head():
        terminate_process_tree(psutil.Process(head.pid), _STOP_GRACE_PERIOD_SECONDS)
        _delete_ray_address_file(head.address)
    _get_record_path().unlink(missing_ok=True)


def _get_record_path() -> Path:
    # The host name keeps the records of nodes with a shared home directory apart.
    return get_state_directory(Path.home()) / f"cluster-{socket.gethostname()}.json"


def _build_head_environment() -> dict[str, str]:
    interpreter_directory = str(Path(sys.executable).parent)
    environment = build_local_ray_environment(os.environ) | {
        "PATH": os.pathsep.join([interpreter_directory, os.environ.get("PATH", os.defpath)]),
        "PYTHONUNBUFFERED": "1",
        WORKING_DIRECTORY_VARIABLE: os.getcwd(),
        USER_HOME_VARIABLE: str(Path.home()),
    }
    environment.pop("RAY_ADDRESS", None)
    return environment


def _build_start_arguments(port: int, dashboard_port: int) -> list[str]:
    return [
        "--head",
        "--block",
        f"--node-ip-address={LOOPBACK_ADDRESS}",
        f"--port={port}",
        f"--dashboard-port={dashboard_port}",
        # Ephemeral ports cannot collide with those of another Ray instance on this node.
        "--dashboard-agent-listen-port=0",
        "--min-worker-port=0",
        "--max-worker-port=0",
        f"--ray-client-server-port={find_free_port()}",
    ]


def _wait_until_started(process: psutil.Popen, log_path: Path) -> None:
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while "Ray runtime started" not in log_path.read_text():
        if process.poll() is not None or time.monotonic() > deadline:
            raise UserError(f"Ray failed to start. See {log_path} for the cause.")
        time.sleep(0.1)


def _delete_ray_address_file(address: str) -> None:
    """Delete Ray's record of the latest cluster if it holds `address`, on which a later `ray.init()` would hang."""
    temporary_directory = os.environ.get("RAY_TMPDIR")
    if not temporary_directory and sys.platform == "linux":
        temporary_directory = os.environ.get("TMPDIR")
    address_file = Path(temporary_directory or "/tmp", "ray", "ray_current_cluster")
    if address_file.exists() and address_file.read_text().strip() == address:
        address_file.unlink()
