"""The head's record. tests/cli/test_job_submission.py starts and stops a real head."""

import json
import socket

import psutil
import pytest

from kinoray.cluster.head import get_running_head, start_head
from kinoray.errors import UserError


@pytest.fixture
def write_record(tmp_path, monkeypatch):
    """Return a function that records this process as the head, with its start time shifted by an offset."""
    monkeypatch.setenv("HOME", str(tmp_path))

    def write(start_time_offset):
        process = psutil.Process()
        record = {
            "pid": process.pid,
            "started_at": process.create_time() + start_time_offset,
            "address": "127.0.0.1:6379",
            "dashboard": "http://127.0.0.1:8265",
            "folder": "/project",
        }
        (tmp_path / ".kinoray").mkdir()
        (tmp_path / f".kinoray/cluster-{socket.gethostname()}.json").write_text(json.dumps(record))
        return record

    return write


def test_stored_record_round_trips(write_record):
    record = write_record(start_time_offset=0)
    assert get_running_head().to_json() == record


def test_reused_pid_is_not_a_running_head(write_record):
    write_record(start_time_offset=-60)
    assert get_running_head() is None


def test_dashboard_port_in_use_is_rejected():
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(UserError, match="Set --dashboard-port"):
        start_head(dashboard_port=server.getsockname()[1])
