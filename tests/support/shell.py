"""Runs commands in subprocesses, isolated from the user's home directory, cluster and tracking store."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from kinoray.cluster.processes import is_process_alive, terminate_processes

REPOSITORY_ROOT = Path(__file__).parents[2]
USER_ENVIRONMENT = dict(os.environ)  # Captured before a command in the test process modifies it.

COMMAND_TIMEOUT_SECONDS = 600

_SHELL_ID_VARIABLE = "TEST_SHELL_ID"


def wait_until(condition, timeout_seconds=120):
    """Call `condition` until its result is true and return that result. Fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        if result := condition():
            return result
        assert time.monotonic() < deadline, f"Timed out after {timeout_seconds} seconds."
        time.sleep(0.02)


class Shell:
    """A context manager that runs commands in `directory`, and on exit kills every process that they started.

    Attributes:
        directory: The working directory of the commands.
        scratch_directory: A temporary directory outside `directory`, which is also RAY_TMPDIR.
        home_directory: The HOME of the commands.
        environment: The environment of the commands, which a test may modify.
    """

    def __init__(self, directory):
        self._id = uuid.uuid4().hex
        self.directory = directory
        self.scratch_directory = Path(f"/tmp/kinoray-{self._id[:6]}")  # Ray's socket paths have a length limit.
        self.home_directory = self.scratch_directory / "home"
        self.home_directory.mkdir(parents=True)
        inherited = {
            name: value
            for name, value in USER_ENVIRONMENT.items()
            if not name.startswith(("RAY_", "MLFLOW_", "KINORAY_"))
        }
        self.environment = inherited | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self.home_directory),
            "HF_HOME": inherited.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
            "RAY_TMPDIR": str(self.scratch_directory),
            "SPT_NOENV": "1",  # Otherwise Ray's process titles overwrite the environment, and with it the shell ID.
            _SHELL_ID_VARIABLE: self._id,
        }

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        terminate_processes(self.list_processes(), grace_period_seconds=0)
        shutil.rmtree(self.scratch_directory, ignore_errors=True)

    def start(self, *command):
        """Start `command` in a new session, with text pipes for stdout and stderr, and return its process."""
        return psutil.Popen(
            [str(argument) for argument in command],
            cwd=self.directory,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def run(self, *command, exit_code=0):
        """Run `command`, assert that it exits with `exit_code` and no traceback, and return a `CompletedProcess`."""
        process = self.start(*command)
        stdout, stderr = process.communicate(timeout=COMMAND_TIMEOUT_SECONDS)
        assert process.returncode == exit_code, stdout + stderr
        assert "Traceback" not in stderr, stderr
        assert "leaked" not in stderr, stderr
        return subprocess.CompletedProcess(command, exit_code, stdout, stderr)

    def run_json(self, *arguments):
        """Run `kinoray` with `arguments` and --json, and return the parsed output."""
        return json.loads(self.run("kinoray", *arguments, "--json").stdout)

    def list_processes(self):
        """Return the live processes that this shell's commands started, directly or indirectly."""
        processes = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(_SHELL_ID_VARIABLE) == self._id and is_process_alive(process):
                    processes.append(process)
        return processes

    def list_listening_addresses(self):
        """Return the local address of every TCP socket on which one of this shell's processes listens."""
        addresses = []
        for process in self.list_processes():
            with suppress(psutil.Error):
                connections = process.net_connections("tcp")
                addresses += [connection.laddr for connection in connections if connection.status == psutil.CONN_LISTEN]
        return addresses

    def interrupt(self, process):
        """Send Ctrl-C to `process`, assert that it exits cleanly and leaves no process, and return its stderr."""
        os.killpg(process.pid, signal.SIGINT)
        _, stderr = process.communicate(timeout=60)
        assert process.returncode == 130, stderr
        assert "Traceback" not in stderr, stderr
        assert not self.list_processes(), stderr
        return stderr

    def kill(self, process):
        """Send SIGKILL to `process` alone, and wait until Ray's processes have exited too."""
        process.kill()
        # Ray's processes exit promptly, except for two agents that would take a minute.
        wait_until(lambda: len(self.list_processes()) <= 2, timeout_seconds=20)
        terminate_processes(self.list_processes(), grace_period_seconds=0)
