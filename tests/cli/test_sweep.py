"""`kinoray sweep` on a real Ray instance and MLflow store."""

import csv
import io
import statistics
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from kinoray.cli.main import main
from kinoray.storage import StoragePath
from kinoray.tracking.store import create_client, find_run
from kinoray.training.sweep.report import TrialGroup
from tests.support.training import TINY_TSM_OPTIONS

VALID_SWEEP = f"job: tsm\nsettings: {TINY_TSM_OPTIONS}\ngrid:\n  - {{lr: 5e-2, seed: [0, 1]}}\n"
FAILING_GRID = "  - {shift_div: 1000}\n"
MEAN_MARKER_RGB = (31, 119, 180)  # Matplotlib's tab:blue


@dataclass(frozen=True)
class FailedSweep:
    """The state after a sweep in which two trials succeeded and one failed."""

    file: Path
    directory: Path
    arguments: list[str]
    stdout: str
    stderr: str
    table: list[dict[str, str]]
    log_times: dict[Path, int]
    mlflow_status: str


def get_log_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.glob("*.log")}


@pytest.fixture(scope="module")
def failed_sweep(dataset, tmp_path_factory):
    file = tmp_path_factory.mktemp("sweep") / "study.yaml"
    file.write_text(VALID_SWEEP + FAILING_GRID)
    directory = file.with_name("out")
    arguments = [str(file), "--data", dataset.directory.uri, "--out", str(directory), "--epochs", "1"]
    with (
        redirect_stdout(io.StringIO()) as stdout,
        redirect_stderr(io.StringIO()) as stderr,
        pytest.raises(SystemExit, match=r"^2$"),
    ):
        main(["sweep", *arguments])

    run_key = StoragePath.parse(directory / "sweep.json").read_json()["key"]
    return FailedSweep(
        file=file,
        directory=directory,
        arguments=arguments,
        stdout=stdout.getvalue(),
        stderr=stderr.getvalue(),
        table=list(csv.DictReader((directory / "table.csv").read_text().splitlines())),
        log_times=get_log_times(directory),
        mlflow_status=find_run(create_client(), run_key).info.status,
    )


@pytest.fixture(scope="module")
def resumed_result(failed_sweep, run_json):
    """The --json output of the same command, after the failing trial was removed from the file."""
    failed_sweep.file.write_text(VALID_SWEEP)
    return run_json("sweep", *failed_sweep.arguments)


def test_error_names_the_log_and_the_cause_of_a_failed_trial(failed_sweep):
    (log_path,) = failed_sweep.directory.glob("shift_div=1000-*.log")
    assert "1 trial failed" in failed_sweep.stderr
    assert f"{log_path.name}: --shift-div 1000 would shift none" in failed_sweep.stderr


def test_failed_trial_does_not_stop_the_others(failed_sweep):
    scored_counts = [(row["settings"], row["scored"]) for row in failed_sweep.table]
    assert scored_counts == [("lr=0.05", "2"), ("shift_div=1000", "0")]


def test_results_are_printed_despite_a_failed_trial(failed_sweep):
    assert "lr=0.05 2 of 2" in " ".join(failed_sweep.stdout.split())


def test_failed_trial_marks_the_mlflow_run_as_failed(failed_sweep):
    assert failed_sweep.mlflow_status == "FAILED"


def test_resumed_sweep_skips_finished_trials(failed_sweep, resumed_result):
    assert len(failed_sweep.log_times) >= 3
    assert get_log_times(failed_sweep.directory) == failed_sweep.log_times


def test_table_has_the_mean_and_std_over_seeds(resumed_result):
    (row,) = resumed_result["table"]
    losses = [trial["last"]["loss"] for trial in resumed_result["trials"]]
    assert row["loss"] == statistics.mean(losses)
    assert row["loss_deviation"] == statistics.stdev(losses) > 0


def test_table_has_the_interval_of_the_mean(failed_sweep, resumed_result):
    (row,) = resumed_result["table"]
    low, high = row["top1_ci"]
    assert low <= row["top1"] < high
    assert float(failed_sweep.table[0]["top1_ci_high"]) == high
    assert f"{low:.1%} to {high:.1%}" in failed_sweep.stdout


def test_difference_within_the_interval_is_marked(monkeypatch, capsys, tmp_path):
    groups = [
        TrialGroup({"lr": lr}, 1, {"top1": [top1]}, None, None, {"top1": (top1 - 0.1, top1 + 0.1)}, notes=["A note."])
        for lr, top1 in enumerate([0.5, 0.75, 0.8])
    ]
    result = SimpleNamespace(groups=groups, report_files=[], errors={})
    monkeypatch.setattr("kinoray.cli.sweep.execute_sweep", lambda *arguments, **options: nullcontext(result))
    (tmp_path / "study.yaml").write_text(VALID_SWEEP)
    main(["sweep", str(tmp_path / "study.yaml")])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[1:4] == [
        "lr=0 1 of 1 50.0% 40.0% to 60.0% -30.0%",
        "lr=1 1 of 1 75.0% 65.0% to 85.0% ~ -5.0%",
        "lr=2 1 of 1 80.0% 70.0% to 90.0%",
    ]
    assert lines[6].startswith("~ marks a difference that is within the 95% interval")
    assert lines.count("A note.") == 1


def test_table_has_the_model_size_and_throughput(resumed_result):
    (row,) = resumed_result["table"]
    assert row["parameters"] > 1e5
    assert row["clips_per_second"] > 0


def test_plot_file_shows_the_mean_marker(failed_sweep, resumed_result):
    image = cv2.imread(str(failed_sweep.directory / "plot.png"), cv2.IMREAD_COLOR_RGB)
    assert np.all(image == MEAN_MARKER_RGB, axis=-1).sum() > 50


def test_trials_are_nested_under_the_mlflow_run_of_the_sweep(resumed_result):
    client = create_client()
    parent = client.get_run(resumed_result["mlflow_run"]).info
    children = client.search_runs([parent.experiment_id], f"tags.mlflow.parentRunId = '{parent.run_id}'")
    assert sorted(child.info.run_name for child in children) == ["lr=0.05 seed=0", "lr=0.05 seed=1"]


def test_flags_override_the_settings_of_every_trial(resumed_result):
    runs = [create_client().get_run(trial["mlflow_run"]) for trial in resumed_result["trials"]]
    assert [run.data.params["epochs"] for run in runs] == ["1", "1"]


def test_resumed_sweep_finishes_its_mlflow_run(resumed_result):
    assert create_client().get_run(resumed_result["mlflow_run"]).info.status == "FINISHED"


def test_report_and_sweep_file_are_mlflow_artifacts(resumed_result):
    artifacts = create_client().list_artifacts(resumed_result["mlflow_run"])
    assert {artifact.path for artifact in artifacts} == {"table.csv", "plot.png", "study.yaml"}


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("grid: {lr: [1]}", [], "needs a line `job:`"),
        ("job: tsn\ngrid: {lr: [1]}", [], "not tsn"),
        ("job: tsm", [], "has no `grid`"),
        ("job: tsm\ngird: {lr: [1]}", [], "Did you mean grid?"),
        ("job: tsm\ngrid: {seeds: [1]}", [], "Did you mean seed?"),
        ("job: tsm\ngrid: {lr: []}", [], "lr has no values"),
        ("job: tsm\ngrid:\n  lr: [1]\n  lr: [2]", [], "line 4: lr is set twice"),
        ("job: tsm\ngrid: {epochs: [1, 0]}", [], "--epochs must be at least 1"),
        ("job: tsm\ngrid: {out: [a, b]}", [], "sets each trial's out"),
        ("job: tsm\ngrid: {shift: [yes, no]}", ["--no-shift"], "--shift is in the grid"),
        ("job: tsm\ngrid: {lr: [1]}", ["--epoch", "1"], "Did you mean --epochs?"),
        ("job: tsm\ngrid: {lr: [1]}", ["--at-once", "0"], "--at-once must be at least 1"),
        pytest.param(
            f"job: tsm\ngrid: {{seed: &a {list(range(99))}, lr: *a, epochs: *a, patience: *a}}",
            [],
            "96,059,601 trials",
            id="too many trials",
        ),
    ],
)
def test_invalid_sweep_is_rejected_before_anything_is_written(run_user_error, tmp_path, text, flags, message):
    file = tmp_path / "study.yaml"
    file.write_text(text)
    assert message in run_user_error("sweep", file, "--out", tmp_path / "out", *flags)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_dry_run_lists_the_distinct_trials_of_a_windows_file(run_json, tmp_path, encoding):
    file = tmp_path / "study.yaml"
    file.write_bytes("job: TSM \r\ngrid:\r\n  shift-div: [4, 8, 8]\r\n  lr_steps: [[1, 2]]\r\n".encode(encoding))
    expected = [{"shift_div": 4, "lr_steps": [1, 2]}, {"shift_div": 8, "lr_steps": [1, 2]}]
    assert run_json("sweep", file, "--dry-run") == expected
