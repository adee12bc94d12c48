"""Command dispatch, --help and exit codes."""

import os
import subprocess
import sys
from importlib import metadata

import pytest

from kinoray.cli.main import get_command_summaries, main

# Prints the help of the commands in its arguments, and then the names of the slow libraries that were imported.
HELP_PROGRAM = """
import sys
from contextlib import suppress
from kinoray.cli.main import main

for command in sys.argv[1:]:
    with suppress(SystemExit):
        main([*command.split(), "--help"])
print(sorted({"torch", "ray", "mlflow", "matplotlib"} & set(sys.modules)))
"""


@pytest.fixture(scope="module")
def help_output():
    command = [sys.executable, "-c", HELP_PROGRAM, "", *get_command_summaries()]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_help_imports_no_slow_library(help_output):
    assert help_output.splitlines()[-1] == "[]"


@pytest.mark.parametrize("command", get_command_summaries())
def test_every_command_has_help(help_output, command):
    assert f"usage: kinoray {command} " in help_output


def test_help_shows_no_type_annotations(help_output):
    assert "{None" not in help_output
    assert "STR" not in help_output.split()


@pytest.mark.parametrize("arguments", [[], ["--help"], ["train", "-h"]])
def test_usage_lists_the_model_families(capsys, arguments):
    main(arguments)
    usage = capsys.readouterr().out
    assert all(f"  train {family} " in usage for family in ("tsm", "saliency", "fusion"))


def test_module_entry_point_prints_the_version(shell):
    assert shell.run(sys.executable, "-m", "kinoray", "--version").stdout.strip() == metadata.version("kinoray")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian tsm", "Did you mean train tsm?"),
        ("train fusoin", "Did you mean train fusion?"),
        ("preprocess", "no directory data/videos"),
        ("preprocess . --shortside 3", "Did you mean --short-side?"),
        ("inspect nowhere", "kinoray preprocess VIDEOS --out nowhere"),
        ("predict run nothing.mp4", "no file or directory nothing.mp4"),
        ("ui", "no runs/mlflow.db"),
    ],
)
def test_user_error_exits_with_code_2_and_writes_nothing(shell, line, message):
    assert message in shell.run("kinoray", *line.split(), exit_code=2).stderr
    assert not list(shell.directory.iterdir())


@pytest.mark.parametrize("line", ["train tsm --config locked/file", "import locked/file --out model"])
def test_inaccessible_file_is_not_reported_as_missing(shell, line):
    """`Path.is_file` returns False for a file in a directory without search permission."""
    locked_directory = shell.directory / "locked"
    locked_directory.mkdir(mode=0)
    command = ["kinoray", *line.split()]
    if os.geteuid() == 0:  # Drop the capabilities that let root ignore permissions.
        command = ["setpriv", "--bounding-set", "-dac_override,-dac_read_search", *command]
    stderr = shell.run(*command, exit_code=2).stderr
    locked_directory.rmdir()
    assert "Permission denied" in stderr
