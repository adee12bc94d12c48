"""The entry point of the `kinoray` command and of the job scripts."""

import io
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module

from kinoray.cluster.environment import configure_process
from kinoray.errors import UserError, format_suggestion
from kinoray.models.registry import list_families

USER_ERROR_EXIT_CODE = 2
INTERRUPTED_EXIT_CODE = 130  # The shell's convention: 128 + SIGINT.


@dataclass(frozen=True)
class Command:
    """A command of `kinoray`. Its module is imported only when the command runs.

    Attributes:
        module: The module in `kinoray.cli` that implements the command.
        function: The name of the function in `module` that takes the command's arguments.
        config_class: The name of the class in `module` that declares the options. None for `train`, where each model
            family has one.
        summary: One line for `kinoray --help`.
        has_aliases: Whether `module` defines `ALIASES` for the flags of this command.
    """

    module: str
    function: str
    config_class: str | None
    summary: str
    has_aliases: bool = False


COMMANDS = {
    "demo": Command("demo", "run_demo", "DemoConfig", "run the whole workflow on rendered videos or on your videos"),
    "preprocess": Command(
        "preprocess", "run_preprocess", "PreprocessConfig", "decode a directory of videos into a dataset"
    ),
    "inspect": Command("inspect", "run_inspect", "InspectConfig", "show the contents of a dataset"),
    "train": Command("train", "run_train", None, "train a model"),
    "evaluate": Command(
        "evaluate", "run_evaluate", "EvaluateConfig", "evaluate a model or an ensemble", has_aliases=True
    ),
    "predict": Command("predict", "run_predict", "PredictConfig", "predict the classes or saliency maps of videos"),
    "score": Command("evaluate", "run_score", "ScoreConfig", "score saliency maps from any tool"),
    "export": Command("convert", "run_export", "ExportConfig", "export a model to ONNX and verify it"),
    "sweep": Command("sweep", "run_sweep", "SweepConfig", "train a grid of hyperparameters and compare the results"),
    "import": Command("convert", "run_import", "ImportConfig", "convert a published checkpoint", has_aliases=True),
    "ui": Command("ui", "run_ui", "UIConfig", "compare runs in the MLflow UI"),
    "cluster": Command(
        "cluster", "run_cluster", "ClusterConfig", "start or stop a local Ray cluster, or show any cluster's status"
    ),
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command in `argv`, which defaults to the arguments of the process.

    A user error exits with code 2, and an interrupt with code 130.
    """
    arguments = list(sys.argv[1:] if argv is None else argv)
    with _handle_command_errors():
        configure_process()  # Before the command's module is imported, because it makes imports faster.
        if _starts_with_command(arguments):
            command = COMMANDS[arguments[0]]
            module = import_module(f"kinoray.cli.{command.module}")
            getattr(module, command.function)(arguments[1:])
        elif arguments == ["--version"]:
            from importlib.metadata import version

            print(version("kinoray"))
        elif not arguments or arguments[-1] in ("-h", "--help"):
            print(format_usage())
        else:
            raise _create_unknown_command_error(arguments)


def get_command_summaries() -> dict[str, str]:
    """Return the one-line summary of each command by name, with a `train <family>` entry for each model family."""
    summaries: dict[str, str] = {}
    for name, command in COMMANDS.items():
        if name == "train":
            summaries |= {f"train {family.name}": family.summary for family in list_families().values()}
        else:
            summaries[name] = command.summary
    return summaries


def format_usage() -> str:
    """Return the text of `kinoray --help`."""
    summaries = get_command_summaries()
    name_width = max(map(len, summaries))
    lines = ["usage: kinoray COMMAND [--help]", "       kinoray --version", "", "Commands:"]
    lines += [f"  {name:{name_width}}  {summary}" for name, summary in summaries.items()]
    return "\n".join(lines)


@contextmanager
def _handle_command_errors() -> Iterator[None]:
    """Turn user errors and interrupts into a message and an exit code, without a traceback."""
    # Both signals raise KeyboardInterrupt, so cleanup runs on `ray job stop`, and even if SIGINT was being ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file name may contain characters that the terminal's encoding cannot represent.
        sys.stdout.reconfigure(errors="backslashreplace")

    try:
        yield
    except BrokenPipeError:
        # The reader has exited, as in `kinoray inspect | head`. Without this, flushing stdout at exit fails again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        from kinoray.console import print_error  # Rich would double the time of `kinoray --help`.

        print_error(str(error))
        sys.exit(USER_ERROR_EXIT_CODE)
    except KeyboardInterrupt:
        from kinoray.console import print_info

        print_info("Interrupted. To resume preprocessing, a training run or a sweep, run the same command again.")
        sys.exit(INTERRUPTED_EXIT_CODE)


def _starts_with_command(arguments: Sequence[str]) -> bool:
    if not arguments or arguments[0] not in COMMANDS:
        return False
    return arguments[0] != "train" or (len(arguments) > 1 and arguments[1] in list_families())


def _create_unknown_command_error(arguments: Sequence[str]) -> UserError:
    resembles_train = bool(format_suggestion(arguments[0], ["train"]))
    name = " ".join(arguments[:2]) if resembles_train else arguments[0]
    suggestion = format_suggestion(name, get_command_summaries())
    return UserError(f"Unknown command `{name}`.{suggestion}\n\n{format_usage()}")
