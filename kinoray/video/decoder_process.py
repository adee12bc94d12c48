"""Runs a generator in a subprocess, so that a decoder that crashes or hangs fails only one video.

Ray Data alone is not enough: it retries a crashing task forever, and has no timeout for a task that hangs.
"""

import atexit
import importlib
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self

from kinoray.cluster.environment import build_subprocess_environment
from kinoray.errors import UserError
from kinoray.object_store import is_storage_outage
from kinoray.video.files import DecodeError
from kinoray.video.frame_config import MAX_PIXELS

DECODER_TIMEOUT_SECONDS = 120
_SEND_INTERVAL_SECONDS = 0.005  # waking the parent for every frame would add a fifth to the decoding time


class DecoderProcess:
    """A subprocess that is started on first use, reused between calls, and restarted after a failure.

    Leaving a `with` block closes it.
    """

    _connection: Connection  # exists while there is a process

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._is_cancelled = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def run[Item](self, generate: Callable[[], Iterator[Item | None]], timeout_seconds: float) -> Generator[Item]:
        """Call `generate` in the subprocess and yield its items.

        Args:
            generate: A picklable generator function. None is a heartbeat: it resets the timeout and is not yielded.
            timeout_seconds: The longest wait for the next item or heartbeat.

        Raises:
            DecodeError: If `generate` raises, crashes the subprocess or times out.
            UserError: If object storage is unreachable, which is not a failure of the video.
            CancelledError: If `cancel` was called.
        """
        self._raise_if_cancelled()
        if self._process is None or self._process.poll() is not None:
            self._start_process()
        is_finished = False
        try:
            self._connection.send(generate)
            while not is_finished:
                self._raise_if_cancelled()
                if not self._connection.poll(timeout_seconds):
                    raise DecodeError(f"the decoder timed out: it produced no frame for {timeout_seconds:g} seconds")
                items, is_finished, error = self._connection.recv()
                yield from items
                if error:
                    raise error
        except EOFError, ConnectionError:
            exit_code = self._process.wait() if self._process else 0
            cause = signal.Signals(-exit_code).name if exit_code < 0 else f"exit code {exit_code}"
            raise DecodeError(f"the decoder crashed ({cause})") from None
        finally:
            if not is_finished:  # the subprocess would send this call's remaining items to the next call
                self.close()

    def cancel(self) -> None:
        """Stop the current call to `run` and reject all later ones. Any thread may call this."""
        self._is_cancelled = True
        if process := self._process:
            process.kill()

    def close(self) -> None:
        """Kill the subprocess. A later call to `run` starts a new one."""
        if self._process:
            self._process.kill()
            self._process.wait()
            self._connection.close()
            self._process = None
            atexit.unregister(self.close)

    def _raise_if_cancelled(self) -> None:
        if self._is_cancelled:
            raise CancelledError

    def _start_process(self) -> None:
        self.close()
        atexit.register(self.close)
        limits = {"OMP_NUM_THREADS": "1", "OPENCV_IO_MAX_IMAGE_PIXELS": str(MAX_PIXELS)}
        self._connection, child_connection = Pipe()
        with child_connection:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(child_connection.fileno())],
                env=build_subprocess_environment(limits),
                pass_fds=[child_connection.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                process_group=0,  # only the parent receives Ctrl-C
            )
        self._connection.recv()  # waits until it is ready, so that startup does not count toward the timeout


def _serve_requests(connection: Connection) -> None:
    """The subprocess's main loop. It imports the decoders first, so that this does not count toward a timeout."""
    import cv2

    importlib.import_module("kinoray.video.frames")
    cv2.setNumThreads(1)
    connection.send("ready")
    while True:
        _run_generator(connection.recv(), connection)


def _run_generator(generate: Callable[[], Iterator[Any]], connection: Connection) -> None:
    """Send the items of `generate` in messages of (items, is_finished, error or None)."""
    items = []
    reported_error = None
    send_deadline = time.monotonic() + _SEND_INTERVAL_SECONDS
    try:
        for item in generate():
            if item is not None:
                items.append(item)
            if time.monotonic() > send_deadline:
                connection.send((items, False, None))
                items = []
                send_deadline = time.monotonic() + _SEND_INTERVAL_SECONDS
    except Exception as error:
        reported_error = _convert_error(error)
    connection.send((items, True, reported_error))


def _convert_error(error: Exception) -> DecodeError | UserError:
    if isinstance(error, DecodeError):
        return error
    if is_storage_outage(error):
        return UserError(f"Object storage is unreachable. Run the same command again once it is available. ({error})")
    return DecodeError(getattr(error, "strerror", None) or f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    try:
        _serve_requests(Connection(int(sys.argv[1])))
    except EOFError, ConnectionError:  # the parent has exited
        sys.exit()
