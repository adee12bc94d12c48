"""`kinoray export` and `kinoray import`: convert a model to ONNX, or a published checkpoint to a model."""

from dataclasses import dataclass

from kinoray.config.options import REQUIRED, CommandConfig, option
from kinoray.config.parser import parse_options
from kinoray.console import format_command, format_size, print_info, print_json, print_table, print_text
from kinoray.errors import require
from kinoray.loading import open_model
from kinoray.models.importing import FROM_WEIGHTS, ImportConfig, import_checkpoint
from kinoray.storage import StoragePath

ALIASES = {"--dense-sample": "--sampling dense"}


@dataclass(frozen=True, kw_only=True)
class ExportConfig(CommandConfig):
    """Export a model to ONNX. The file is written only if ONNX Runtime reproduces torch's outputs."""

    model: str = option(
        REQUIRED,
        "A run directory (which selects its best model), a model directory such as RUN/last, or an MLflow URI.",
        positional=True,
    )
    out: str = option(REQUIRED, "The output file.", metavar="FILE.onnx")
    whole_clips: bool = option(
        False, "For an online model, export a graph that takes whole clips instead of one frame and the state."
    )
    json: bool = option(False, "Print the graph's inputs and outputs and the verification error as JSON.")


def run_export(arguments: list[str]) -> None:
    """Run `kinoray export` with the command-line `arguments`."""
    config = parse_options(ExportConfig, "export", arguments)
    path = StoragePath.parse(config.out)
    path.check_persistent()
    require(
        path.name.lower().endswith(".onnx") and not path.is_directory(),
        f"--out must be a file whose name ends in .onnx, not {config.out}.",
    )
    model = open_model(config.model)
    # This imports torch, which takes seconds, so it comes after the arguments and paths have been checked.
    from kinoray.inference.export import export_model

    print_info(f"Exporting {config.model}.")
    result = export_model(model, path, whole_clips=config.whole_clips)
    if config.json:
        print_json(result.to_json())
        return

    rows = []
    for direction, tensors in {"input": result.inputs, "output": result.outputs}.items():
        for tensor in tensors:
            rows.append([direction, tensor.name, tensor.type, " × ".join(map(str, tensor.shape))])
    print_table(["", "name", "type", "shape"], rows, text_columns=4)
    print_text(f"\nWrote {path} ({format_size(result.size_bytes)}).")
    print_text(f"Verified with ONNX Runtime: maximum relative error {result.relative_error:.0e}.")


def run_import(arguments: list[str]) -> None:
    """Run the command with the command-line `arguments`, and print each inferred option with its source."""
    config = parse_options(ImportConfig, "import", arguments, ALIASES)
    class_names = None
    if config.classes:
        from kinoray.annotations.label_file import read_class_names  # imports PyAV

        class_names = list(read_class_names(config.classes).values())
    imported = import_checkpoint(config, class_names)
    parameter_count = sum(parameter.numel() for parameter in imported.model.parameters())
    options = imported.inferred_options | {"parameters": (parameter_count, FROM_WEIGHTS)}
    if config.json:
        print_json({name: value for name, (value, _) in options.items()})
        return
    rows = [(name, value, source) for name, (value, source) in options.items()]
    print_table(["option", "value", "source"], rows, text_columns=3)
    print_text(f"\nNext: {format_command('predict', config.out, 'VIDEO')}")
