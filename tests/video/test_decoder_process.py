"""The decoder subprocess. It imports this module to run the generators, so the imports here must be fast."""

import itertools
import os
import signal
import time
from concurrent.futures import CancelledError
from contextlib import closing

import pytest

from kinoray.video.decoder_process import DecoderProcess
from kinoray.video.files import DecodeError

TIMEOUT_SECONDS = 60


def generate_process_id():
    yield os.getpid()


def generate_one_item():
    yield "only"


def generate_heartbeats_for_three_seconds():
    for _ in range(30):
        time.sleep(0.1)
        yield None
    yield "done"


def generate_then_raise():
    yield "first"
    raise ValueError("invalid header")


def generate_then_crash():
    yield None
    signal.raise_signal(signal.SIGKILL)


def generate_then_hang():
    yield None
    time.sleep(600)


@pytest.fixture(scope="module")
def shared_process():
    with DecoderProcess() as process:
        yield process


@pytest.fixture
def process(shared_process):
    """A running process that has already imported this module, so that importing cannot cause a timeout."""
    get_process_id(shared_process)
    return shared_process


def get_process_id(process):
    (process_id,) = process.run(generate_process_id, TIMEOUT_SECONDS)
    return process_id


def test_one_subprocess_serves_consecutive_calls(process):
    assert get_process_id(process) == get_process_id(process) != os.getpid()


def test_heartbeats_reset_the_timeout_and_are_not_yielded(process):
    assert list(process.run(generate_heartbeats_for_three_seconds, timeout_seconds=2)) == ["done"]


def test_exception_is_raised_as_decode_error_after_the_preceding_items(process):
    items = process.run(generate_then_raise, TIMEOUT_SECONDS)
    assert next(items) == "first"
    with pytest.raises(DecodeError, match="ValueError: invalid header"):
        next(items)


def test_crash_is_raised_as_decode_error(process):
    with pytest.raises(DecodeError, match=r"crashed \(SIGKILL\)"):
        list(process.run(generate_then_crash, TIMEOUT_SECONDS))


def test_hang_is_raised_as_decode_error(process):
    with pytest.raises(DecodeError, match=r"timed out: .* 0\.2 seconds"):
        list(process.run(generate_then_hang, timeout_seconds=0.2))


def test_abandoned_call_does_not_leak_items_into_the_next(process):
    with closing(process.run(itertools.count, TIMEOUT_SECONDS)) as items:
        next(items)
    assert list(process.run(generate_one_item, TIMEOUT_SECONDS)) == ["only"]


def test_cancelled_process_rejects_later_calls():
    with DecoderProcess() as process:
        process.cancel()
        with pytest.raises(CancelledError):
            get_process_id(process)
