"""The sweep files in sweeps/, which reproduce the ablation studies of the papers."""

from dataclasses import replace

import pytest

from kinoray.models.serialization import write_model
from kinoray.storage import StoragePath
from kinoray.training.command_line import check_model_buildable, format_train_arguments, resolve_train_config
from kinoray.training.sweep.plan import read_sweep_plan
from kinoray.training.sweep.trials import create_trials
from tests.support.shell import REPOSITORY_ROOT
from tests.support.training import create_job, run_two_steps

SMALL_PRESET = ["--preset", "small"]


@pytest.fixture(params=sorted((REPOSITORY_ROOT / "sweeps").glob("*.yaml")), ids=lambda path: path.stem)
def sweep_file(request):
    return request.param


def get_distinct_configs(plan):
    """Return the configs of `plan`, ignoring their seeds."""
    return {replace(point.config, seed=0) for point in plan.points}


def test_sweep_file_uses_a_published_preset(sweep_file):
    plan = read_sweep_plan(sweep_file, [])
    assert len(plan.points) >= 3
    assert "small" not in {point.config.preset for point in plan.points}


def test_preset_flag_overrides_the_sweep_file(sweep_file):
    plan = read_sweep_plan(sweep_file, SMALL_PRESET)
    assert len(plan.points) >= 3
    assert {point.config.preset for point in plan.points} == {"small"}


@pytest.mark.parametrize("arguments", [[], SMALL_PRESET], ids=["published", "small"])
def test_trial_arguments_reproduce_the_config(sweep_file, arguments):
    plan = read_sweep_plan(sweep_file, arguments)
    for config in get_distinct_configs(plan):
        assert resolve_train_config(plan.family, format_train_arguments(plan.family, config)) == config


def test_every_model_is_buildable_with_the_small_preset(sweep_file):
    plan = read_sweep_plan(sweep_file, SMALL_PRESET)
    for config in get_distinct_configs(plan):
        check_model_buildable(plan.family, config)


@pytest.mark.slow
def test_every_model_trains_with_the_small_preset(sweep_file, dataset, gaze_dataset, tmp_path):
    data = gaze_dataset if sweep_file.stem.startswith("saliency") else dataset
    arguments = [*SMALL_PRESET, "--weights", "none", "--batch-size", "2", "--data", data.directory.uri]
    for trial in create_trials(read_sweep_plan(sweep_file, arguments), StoragePath.parse(tmp_path)):
        if trial.config.seed > 0 or getattr(trial.config, "fold", 1) > 1:
            continue
        job = create_job(trial.config)
        if trial.grid_values is None:  # A shared stage, which later trials load.
            write_model(trial.directory, job.model)
        if job.config.epochs:
            run_two_steps(job)  # Asserts that the loss is finite.
