import pytest

from kinoray.models.registry import get_family
from kinoray.training.command_line import format_run_name, resolve_train_config, warn_unused_options

TSM = get_family("tsm")


def resolve_line(line):
    return resolve_train_config(TSM, line.split())


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--num-workers 2", "tsm small"),
        ("--lr 1e-2 --no-shift --out runs/first", "first: tsm small shift=false lr=0.01"),
        ("--preset ucf101 --lr-steps 1 2 --data data/ucf", "tsm ucf101 lr_steps=1,2 on ucf"),
        (
            "--epochs 1 --lr 1 --momentum 0 --seed 1 --fold 2 --flip --crop-size 64",
            "tsm small crop_size=64 flip=true fold=2 seed=1 momentum=0 lr=1 …",
        ),
    ],
)
def test_run_name_lists_the_differences_from_the_preset(line, expected):
    assert format_run_name(TSM, resolve_line(line)) == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--lr-steps 3", ["--lr-steps has no effect without --lr-type step."]),
        ("--lr-type step", ["--lr-type has no effect without --lr-steps below --epochs."]),
        ("--no-shift --shift-div 4", ["--shift-div has no effect without --shift."]),
        ("--lr-steps 3 --lr-type step --shift-div 4", []),
        ("--preset ssv2 --epochs 1", []),
    ],
)
def test_changed_option_without_effect_produces_a_warning(capsys, line, expected):
    warn_unused_options(TSM, [resolve_line(line)])
    assert capsys.readouterr().err.splitlines() == [f"Warning: {message}" for message in expected]


def test_option_that_affects_one_of_several_configs_produces_no_warning(capsys):
    warn_unused_options(TSM, [resolve_line("--shift-div 4 --no-shift"), resolve_line("--shift-div 4")])
    assert capsys.readouterr().err == ""
