"""The syntax that every command accepts, tested on a small config class."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import pytest

from kinoray.config.options import REQUIRED, CommandConfig, option
from kinoray.config.parser import parse_known_options, parse_options
from kinoray.errors import UserError

ALIASES = {
    "-b": "--batch-size",
    "-b=0": "--batch-size 1",
    "--dense-sample": "--sampling dense",
    "--consensus-type=avg": "",
}


@dataclass(frozen=True, kw_only=True)
class ExampleConfig(CommandConfig):
    """Run an example."""

    model: Path = option(REQUIRED, "The model.", positional=True)
    inputs: tuple[str, ...] = option((), "The inputs.", positional=True)
    name: str | None = option(None, "The run name.", default_hint="a random name")
    data: str = option("shards", "The dataset.", metavar="DATASET")
    batch_size: int = option(8, "The batch size.", group="Optimization", ge=1)
    weight_decay: float = option(1e-4, "The weight decay.", group="Optimization", aliases=["--wd"])
    lr_steps: tuple[float, ...] = option((20, 40), "The milestones.", group="Optimization")
    frozen_stages: int | None = option(2, "The frozen stages.")
    strides: tuple[int, int] = option((5, 15), "The stride range.")
    sampling: Literal["sparse", "dense"] | None = option(None, "The sampling.")
    test_crops: Literal[1, 3] = option(1, "The crop count.")
    shift: bool = option(True, "The shift.")
    sync_bn: bool = option(False, "SyncBN.")


def parse_line(line):
    return parse_options(ExampleConfig, "example", shlex.split(line), ALIASES)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {}),
        ("--batch-size 4", {"batch_size": 4}),
        ("--batch_size=4", {"batch_size": 4}),
        ("--batch-size 4 --batch-size 5", {"batch_size": 5}),
        ("--weight-decay -1e-3", {"weight_decay": -0.001}),
        ("--frozen-stages None", {"frozen_stages": None}),
        ("--data None", {"data": "None"}),
        ("--name=-a_b=c", {"name": "-a_b=c"}),
        ("--name a_b", {"name": "a_b"}),
        ("--no-shift --sync-bn", {"shift": False, "sync_bn": True}),
        ("--no_shift", {"shift": False}),
        ("--no-shift --shift --no-sync_bn", {}),
        ("--lr-steps 1 2.5", {"lr_steps": (1, 2.5)}),
        ("--lr_steps=1 2", {"lr_steps": (1, 2)}),
        ("--lr-steps 1 2 --lr-steps 3", {"lr_steps": (3,)}),
        ("--lr-steps", {"lr_steps": ()}),
        ("--strides 1 2", {"strides": (1, 2)}),
        ("--sampling dense --test-crops 3", {"sampling": "dense", "test_crops": 3}),
        ("--sampling dense --sampling None", {}),
        ("a_b None", {"inputs": ("a_b", "None")}),
        ("--batch-size 4 a b", {"batch_size": 4, "inputs": ("a", "b")}),
        ("-- -b --no_shift", {"inputs": ("-b", "--no_shift")}),
        ("--wd=2e-4", {"weight_decay": 2e-4}),
        ("-b 4", {"batch_size": 4}),
        ("-b=4", {"batch_size": 4}),
        ("-b 0", {"batch_size": 1}),
        ("-b=0", {"batch_size": 1}),
        ("--dense_sample", {"sampling": "dense"}),
        ("--consensus_type avg", {}),
    ],
)
def test_arguments_set_typed_values(line, expected):
    assert parse_line(f"model {line}") == replace(ExampleConfig(model=Path("model")), **expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: MODEL"),
        ("model --batch-siz 3", "Unknown option --batch-siz. Did you mean --batch-size?"),
        ("model --batch-size", "--batch-size: expected one argument. See `kinoray example --help`."),
        ("model --batch-size 1.5", "--batch-size must be an integer, not '1.5'."),
        ("model --batch-size None", "--batch-size must be an integer, not 'None'."),
        ("model --batch-size 0", "--batch-size must be at least 1"),
        ("model --frozen-stages none", "--frozen-stages must be an integer or None"),
        ("model --lr-steps 1 x", "--lr-steps must be a number, not 'x'."),
        ("model --strides 1", "--strides: expected 2 arguments"),
        ("model --test-crops 2", "--test-crops must be one of 1, 3, not '2'."),
        ("model a --shift True", "Unexpected argument True."),
        ("model --consensus-type identity", "Unknown option --consensus-type."),
    ],
)
def test_invalid_arguments_raise_user_error(line, message):
    with pytest.raises(UserError) as error:
        parse_line(line)
    assert message in str(error.value)


def test_file_name_that_starts_with_a_hyphen_keeps_its_underscores():
    assert parse_options(ExampleConfig, "example", ["model", "-5_x.mp4"]).inputs == ("-5_x.mp4",)


def test_unknown_arguments_are_returned_in_order():
    arguments = shlex.split("model a --epochs 3 --batch-size 4 --flip-pairs left right --out=x")
    config, unknown_arguments = parse_known_options(ExampleConfig, "example", arguments)
    assert config.batch_size == 4
    assert unknown_arguments == ["--epochs", "3", "--flip-pairs", "left", "right", "--out=x"]


@pytest.fixture
def help_lines(capsys, monkeypatch):
    """The lines of --help, with runs of spaces collapsed."""
    monkeypatch.setenv("COLUMNS", "120")
    with pytest.raises(SystemExit, match=r"^0$"):
        parse_line("--help")
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize(
    "expected",
    [
        "usage: kinoray example MODEL [INPUTS...] [OPTIONS]",
        "Run an example.",
        "--name TEXT The run name. (default: a random name)",
        "--data DATASET The dataset. (default: shards)",
        "--weight-decay, --wd NUMBER The weight decay. (default: 0.0001)",
        "--lr-steps NUMBER... The milestones. (default: 20 40)",
        "--frozen-stages N The frozen stages. (default: 2)",
        "--strides N N The stride range. (default: 5 15)",
        "--sampling {sparse,dense} The sampling.",
        "--shift, --no-shift The shift. (default: on)",
        "--sync-bn SyncBN.",
        "--dense-sample Same as --sampling dense.",
    ],
)
def test_help_shows_choices_defaults_and_aliases(help_lines, expected):
    assert expected in help_lines


def test_help_lists_options_under_their_group(help_lines):
    assert [line for line in help_lines if line.endswith(":")] == [
        "Arguments:",
        "Options:",
        "Optimization:",
        "Aliases:",
    ]
    assert help_lines[help_lines.index("Optimization:") + 1].startswith("--batch-size")
