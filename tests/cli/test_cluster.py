"""`kinoray cluster` without a running cluster. test_job_submission.py covers `up` and `down`."""

import pytest

from kinoray.cli.cluster import print_cluster_status
from kinoray.cli.main import main
from kinoray.cluster.status import ClusterStatus, JobStatus, NodeStatus, RayStatus, ServiceStatus


@pytest.fixture
def no_cluster(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_AUTH_MODE", "token")  # `status` would otherwise set it for all later tests.
    for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name, raising=False)


def get_printed_lines(capsys, ray_status):
    service = ServiceStatus("/project")
    print_cluster_status(
        ClusterStatus(address="head:6379", head=None, ray=ray_status, tracking=service, storage=service)
    )
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_help_lists_the_actions(capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["cluster", "--help"])
    assert "{up,status,down}" in capsys.readouterr().out


def test_storage_option_is_rejected_for_other_actions(no_cluster, run_user_error):
    assert "--storage applies only to `kinoray cluster status`" in run_user_error("cluster down", "--storage", "data")


def test_status_json_without_a_cluster(no_cluster, run_json, tmp_path):
    assert run_json("cluster status") == {
        "running": False,
        "tracking": {"place": f"sqlite:///{tmp_path}/runs/mlflow.db", "answers": True, "error": None},
        "storage": {"place": str(tmp_path), "answers": True, "error": None},
    }


def test_status_reports_a_missing_storage_directory(no_cluster, run_json):
    storage = run_json("cluster status", "--storage", "missing")["storage"]
    assert storage == {"place": "missing", "answers": False, "error": "The directory or bucket does not exist."}


def test_status_reports_a_corrupt_tracking_store(no_cluster, run_json, tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/mlflow.db").write_text("This is a text file.")
    assert "not a database" in run_json("cluster status")["tracking"]["error"]


def test_down_without_a_cluster_succeeds(no_cluster, run_json):
    assert run_json("cluster down") == {"running": False}


def test_node_total_excludes_dead_nodes(capsys):
    nodes = (
        NodeStatus("10.0.0.1", head=True, alive=True, cpus=2, gpus=0, memory_bytes=1e9),
        NodeStatus("10.0.0.2", head=False, alive=False, cpus=8, gpus=1, memory_bytes=4e9),
    )
    assert get_printed_lines(capsys, RayStatus(nodes=nodes))[3:6] == [
        "10.0.0.1 (head) 2 0 1.0 GB",
        "10.0.0.2 (dead) 8 1 4.0 GB",
        "total (alive) 2 0 1.0 GB",
    ]


def test_job_table_shows_active_jobs_and_the_latest_finished_ones(capsys):
    finished_jobs = [JobStatus(f"job-{index}", "SUCCEEDED", "true") for index in range(1, 8)]
    lines = get_printed_lines(capsys, RayStatus(jobs=(JobStatus("job-0", "RUNNING", "true"), *finished_jobs)))
    job_ids = [line.split()[0] for line in lines if line.startswith("job-")]
    assert job_ids == ["job-3", "job-4", "job-5", "job-6", "job-7", "job-0"]
