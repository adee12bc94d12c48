"""The tracker, against the SQLite store of the test session."""

import time
from types import SimpleNamespace

import pytest

from kinoray.errors import UserError
from kinoray.storage import StoragePath
from kinoray.tracking import tracker as tracker_module
from kinoray.tracking.store import create_client
from kinoray.tracking.tracker import Tracker

pytestmark = pytest.mark.usefixtures("ray_cluster")  # It also sets MLFLOW_TRACKING_URI.


@pytest.fixture
def retry_delays(monkeypatch):
    """Record the delays of the retry queue instead of sleeping."""
    delays = []
    clock = SimpleNamespace(sleep=delays.append, monotonic=time.monotonic, time=time.time)
    monkeypatch.setattr(tracker_module, "time", clock)
    return delays


@pytest.fixture
def run_key(request):
    return request.node.name


def get_run(tracker):
    return create_client().get_run(tracker.run_id)


def test_resumed_run_logs_no_step_twice(run_key):
    for steps in ([1, 2], [2, 3]):
        with Tracker("kinoray", "resumed", run_key) as tracker:
            for step in steps:
                tracker.log_metrics({"clips": step, "lr": 0.5})
    history = create_client().get_metric_history(tracker.run_id, "lr")
    assert sorted(metric.step for metric in history) == [1, 2, 3]


def test_resumed_run_keeps_its_original_parameters(run_key):
    for parameters in ({"num_workers": 1}, {"num_workers": 2, "added": True}):
        with Tracker("kinoray", "resumed", run_key) as tracker:
            tracker.log_parameters(parameters)
    assert get_run(tracker).data.params == {"num_workers": "1", "added": "True"}


@pytest.mark.parametrize(("exception_type", "expected"), [(KeyboardInterrupt, "KILLED"), (ValueError, "FAILED")])
def test_exception_determines_the_run_status(run_key, exception_type, expected):
    with pytest.raises(exception_type), Tracker("kinoray", "status", run_key) as tracker:
        raise exception_type
    assert get_run(tracker).info.status == expected


def test_long_run_name_is_truncated(run_key):
    with Tracker("kinoray", "long " * 100, run_key) as tracker:
        pass
    assert len(get_run(tracker).info.run_name) == 250


def test_rejected_record_does_not_block_later_records(run_key, retry_delays, tmp_path, capsys):
    with Tracker("kinoray", "rejected", run_key) as tracker:
        tracker.log_artifact(StoragePath.parse(tmp_path / "missing.png"))
        tracker.log_metrics({"clips": 1, "lr": 0.5})
    run = get_run(tracker)
    assert run.data.metrics == {"lr": 0.5}
    assert run.info.status == "FINISHED"
    assert "missing.png" in capsys.readouterr().err


def test_deleted_run_causes_one_warning_and_no_further_delays(run_key, retry_delays, capsys):
    with Tracker("deleted during a run", "deleted", run_key) as tracker:
        create_client().delete_experiment(get_run(tracker).info.experiment_id)
        for step in range(20):
            tracker.log_metrics({"clips": step, "lr": 0.5})
    assert len(retry_delays) == 2
    assert capsys.readouterr().err.count("Warning") == 1


def test_deleted_experiment_is_a_user_error(run_key):
    client = create_client()
    client.delete_experiment(client.create_experiment("deleted before a run"))
    with pytest.raises(UserError, match="Pass a different --experiment"):
        Tracker("deleted before a run", "next", run_key)
