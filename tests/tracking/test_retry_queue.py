import threading
from functools import partial

import pytest

from kinoray.tracking import tracker as tracker_module
from kinoray.tracking.tracker import RetryQueue
from tests.support.shell import wait_until


class Receiver:
    """Collects values, and raises ConnectionError until `is_available` is set."""

    def __init__(self):
        self.is_available = threading.Event()
        self.failure_count = 0
        self.values = []

    def check_health(self):
        if not self.is_available.is_set():
            self.failure_count += 1
            raise ConnectionError("http://user:secret@127.0.0.1 is unreachable")

    def receive(self, value):
        self.check_health()
        self.values.append(value)


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setattr(tracker_module, "RETRY_INTERVAL_SECONDS", 0.01)
    return Receiver()


@pytest.fixture
def queue_in_outage(receiver):
    """A queue of three requests, of which the first has failed more often than a rejected request may."""
    queue = RetryQueue(receiver.check_health)
    for value in range(3):
        queue.put(partial(receiver.receive, value))
    wait_until(lambda: receiver.failure_count > 4 * tracker_module.MAX_CONSECUTIVE_REJECTIONS)
    yield queue
    receiver.is_available.set()
    queue.close(timeout_seconds=10)


def test_requests_are_sent_in_order_after_an_outage(receiver, queue_in_outage):
    receiver.is_available.set()
    assert queue_in_outage.close(timeout_seconds=10)
    assert receiver.values == [0, 1, 2]


def test_close_times_out_during_an_outage(queue_in_outage):
    assert not queue_in_outage.close(timeout_seconds=0)


def test_outage_is_reported_once_and_without_credentials(capsys, queue_in_outage):
    stderr = capsys.readouterr().err
    assert stderr.count("MLflow is unavailable") == 1
    assert "secret" not in stderr
