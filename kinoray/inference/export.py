"""Exports a model to an ONNX file, and verifies with ONNX Runtime that the file computes the same outputs."""

import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from kinoray.errors import UserError, require
from kinoray.models.base import ExportSpec, VideoModel
from kinoray.models.serialization import serialize_config
from kinoray.storage import StoragePath
from kinoray.tasks.saliency import SaliencyTask

OPSET_VERSION = 20
MAX_WEIGHT_BYTES = 2**31 - 2**24  # protobuf's message size limit, minus an allowance for the graph
TRACE_BATCH_SIZE = 2  # tracing with a batch of 1 would make that size a constant
VERIFICATION_BATCH_SIZES = (1, 3)  # both differ from the traced size

# Errors are relative to the largest absolute value of an output.
MAX_RELATIVE_ERROR = 1e-4  # a temporal shift in the wrong direction changes the logits by 6e-3 or more
MAX_MEAN_RELATIVE_ERROR = 2e-3

_EXPORTER_LOGGER_NAMES = ("torch.onnx", "torch.export", "onnxscript", "onnx_ir")
_ONNX_RUNTIME_ERROR_SEVERITY = 3


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of an ONNX graph. A dynamic axis has a name in `shape` instead of a size."""

    name: str
    type: str
    shape: list[int | str]


@dataclass(frozen=True, kw_only=True)
class ExportResult:
    """A verified ONNX file. `relative_error` is the largest difference from torch that the verification measured."""

    path: StoragePath
    size_bytes: int
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    relative_error: float

    def to_json(self) -> dict[str, Any]:
        """Return the `--json` output."""
        return {
            "file": self.path.uri,
            "size_bytes": self.size_bytes,
            "inputs": [asdict(tensor) for tensor in self.inputs],
            "outputs": [asdict(tensor) for tensor in self.outputs],
            "difference": self.relative_error,
        }


def export_model(model: VideoModel, path: StoragePath, *, whole_clips: bool = False) -> ExportResult:
    """Export `model` to the ONNX file `path`, which is written only if it passes verification.

    Args:
        model: A model on the CPU, in eval mode. Its parameters stop requiring gradients.
        path: The output file.
        whole_clips: For a streaming model, export the forward pass on clips instead of the per-frame step.

    Raises:
        UserError: If the model cannot be exported, or if ONNX Runtime's outputs differ from torch's.
    """
    require(model.supports_streaming or not whole_clips, "--whole-clips applies only to online models.")
    spec = model.requires_grad_(False).get_export_spec(whole_clips)
    metadata = {"classes": json.dumps(model.metadata.classes), "config": json.dumps(serialize_config(model))}
    with path.write_atomically() as temporary_path:
        _write_onnx_file(spec, metadata, temporary_path)
        session = _create_session(temporary_path)
        return ExportResult(
            path=path,
            size_bytes=temporary_path.stat().st_size,
            inputs=_describe_tensors(session.get_inputs()),
            outputs=_describe_tensors(session.get_outputs()),
            relative_error=_verify_outputs(spec, session),
        )


class _ListInputAdapter(nn.Module):
    """Takes all inputs as one list, so that `dynamic_shapes` has the same structure for any `forward` signature."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: list[Tensor]) -> Tensor | tuple[Tensor, ...]:
        return self.network(*inputs)


def _write_onnx_file(spec: ExportSpec, metadata: dict[str, str], path: Path) -> None:
    weight_bytes = sum(tensor.nbytes for tensor in spec.module.state_dict().values())
    require(
        weight_bytes < MAX_WEIGHT_BYTES,
        f"The model has {weight_bytes / 1e9:.1f} GB of weights, but a single ONNX file holds at most "
        f"{MAX_WEIGHT_BYTES / 1e9:.1f} GB.",
    )
    with _suppress_exporter_warnings():
        try:
            program = torch.onnx.export(
                _ListInputAdapter(spec.module).eval(),
                (spec.create_example_inputs(TRACE_BATCH_SIZE),),
                input_names=spec.input_names,
                output_names=spec.output_names,
                dynamic_shapes=(list(spec.dynamic_axes.values()),),
                opset_version=OPSET_VERSION,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise UserError(f"torch cannot export this model: {error.__cause__ or error}") from error
        assert program is not None
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # they contain stack traces with local file paths
        program.model.metadata_props.update(metadata)
        path.write_bytes(program.model_proto.SerializeToString())  # `program.save` puts large weights in a second file


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        for logger in map(logging.getLogger, _EXPORTER_LOGGER_NAMES):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def _create_session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONNX_RUNTIME_ERROR_SEVERITY
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def _describe_tensors(tensors: Sequence[onnxruntime.NodeArg]) -> list[TensorInfo]:
    return [
        TensorInfo(tensor.name, tensor.type.removeprefix("tensor(").removesuffix(")"), tensor.shape)
        for tensor in tensors
    ]


@torch.no_grad()
def _verify_outputs(spec: ExportSpec, session: onnxruntime.InferenceSession) -> float:
    """Compare `session` with torch on example inputs, and return the largest relative error of any output."""
    relative_errors = []
    for batch_size in VERIFICATION_BATCH_SIZES:
        inputs = spec.create_example_inputs(batch_size)
        expected_outputs = spec.module(*inputs)
        if isinstance(expected_outputs, Tensor):
            expected_outputs = (expected_outputs,)
        input_arrays = {name: tensor.numpy() for name, tensor in zip(spec.input_names, inputs, strict=True)}
        actual_outputs = session.run(None, input_arrays)
        for name, expected, actual in zip(spec.output_names, expected_outputs, actual_outputs, strict=True):
            relative_errors.append(_verify_output(name, expected.numpy(), actual))
    return max(relative_errors)


def _verify_output(name: str, expected: NDArray, actual: NDArray) -> float:
    """Return the relative error of the output `name`, or raise `UserError` if it exceeds the tolerance."""
    failure = "The export failed verification, so no file was written"
    require(actual.shape == expected.shape, f"{failure}: {name} has the shape {actual.shape}, not {expected.shape}.")
    errors = np.abs(actual - expected) / max(float(np.abs(expected).max()), 1e-30)
    # In a saliency map, rounding can change the argmax of a near tie in a max pool, and unpooling then moves a value
    # to another pixel. So single pixels may differ, and the bound applies to the median.
    error = float(np.median(errors) if name == SaliencyTask.output_name else errors.max())
    mean_error = float(errors.mean())
    require(
        error <= MAX_RELATIVE_ERROR and mean_error <= MAX_MEAN_RELATIVE_ERROR,
        f"{failure}: {name} differs from torch's output by a relative error of {errors.max():.1e}.",
    )
    return max(error, mean_error)
