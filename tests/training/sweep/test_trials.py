from dataclasses import replace

import pytest

from kinoray.storage import StoragePath
from kinoray.training.sweep.plan import read_sweep_plan
from kinoray.training.sweep.report import group_trials
from kinoray.training.sweep.trials import TrialRunner, create_trials
from tests.support.shell import REPOSITORY_ROOT


@pytest.fixture
def plan_sweep(dataset, tmp_path):
    """Return the plan and the trials for the text of a sweep file."""

    def create(text):
        file = tmp_path / "study.yaml"
        file.write_text(text)
        plan = read_sweep_plan(file, ["--data", dataset.directory.uri])
        return plan, create_trials(plan, StoragePath.parse(tmp_path / "out"))

    return create


@pytest.fixture
def fusion_trials(plan_sweep):
    """The trials for six fusion methods and three seeds."""
    _, trials = plan_sweep((REPOSITORY_ROOT / "sweeps/fusion-method.yaml").read_text())
    return trials


def collect_errors(plan, trials):
    with TrialRunner(plan.family, concurrency=1, parent_run_id="") as runner:
        return {trial.config.name: error for trial, error in runner.run_trials(trials)}


def test_grid_may_vary_an_option_that_is_not_a_hyperparameter(plan_sweep):
    _, trials = plan_sweep("job: tsm\ngrid: {num_workers: [1, 2]}")
    assert [group.name for group in group_trials(trials)] == ["num_workers=1", "num_workers=2"]


def test_trial_keeps_its_directory_when_the_grid_grows(plan_sweep):
    _, (original_trial,) = plan_sweep("job: tsm\ngrid: {lr: 0.1}")
    (original_trial.directory / "run.json").write_json({})
    _, (same_trial, new_trial) = plan_sweep("job: tsm\ngrid: {lr: 0.1, seed: [0, 1]}")
    assert same_trial.directory == original_trial.directory
    assert new_trial.directory.name.startswith("lr=0.1-seed=1-")


def test_trial_does_not_start_if_the_dataset_has_changed(plan_sweep):
    plan, (trial,) = plan_sweep("job: tsm\ngrid: {seed: 1}")
    errors = collect_errors(plan, [replace(trial, data_digest="earlier")])
    assert errors == {"seed=1": "the dataset has changed since the sweep started"}


def test_trial_does_not_start_if_its_shared_stage_failed(plan_sweep):
    plan, (spatial, _, fusion) = plan_sweep("job: fusion\ngrid: {fusion: sum}")
    errors = collect_errors(plan, [replace(spatial, data_digest="earlier"), fusion])
    assert errors["fusion=sum"].startswith("its stage `spatial` failed: the dataset has changed")


def test_shared_stages_come_first_and_once_per_seed(fusion_trials):
    assert [trial.config.only for trial in fusion_trials] == ["spatial", "temporal"] * 3 + [None] * 18


def test_trials_use_the_shared_stages_of_their_seed(fusion_trials):
    for trial in fusion_trials[6:]:
        config = trial.config
        stages = [(stage.config.seed, stage.directory.uri) for stage in trial.dependencies]
        assert stages == [(config.seed, config.spatial), (config.seed, config.temporal)]


def test_shared_stages_are_not_in_the_report(fusion_trials):
    assert [group.trial_count for group in group_trials(fusion_trials)] == [3] * 6
