"""Logs a model directory as an MLflow model: its files, plus the metadata that `mlflow.pyfunc` needs."""

import tempfile
import warnings
from pathlib import Path

import mlflow.pyfunc
from mlflow import MlflowClient
from mlflow.entities import LoggedModel, LoggedModelOutput, LoggedModelStatus
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, DataType, Schema
from mlflow.types.schema import Array, Map

from kinoray.models.location import CONFIG_FILE, TRAINING_VIDEOS_FILE, WEIGHTS_FILE
from kinoray.storage import StoragePath
from kinoray.tracking.store import get_pip_requirement

MODEL_NAME = "model"
# Every logged model stores this module name, so the module can never be renamed.
LOADER_MODULE = "kinoray.inference.pyfunc"

_OUTPUT_SCHEMAS = {
    "classification": Schema(
        [
            ColSpec(DataType.string, "label"),
            ColSpec(DataType.double, "score"),
            ColSpec(Map(DataType.double), "scores"),
        ]
    ),
    "saliency": Schema([ColSpec(Array(Array(Array(DataType.integer))), "maps")]),
}


def log_model(client: MlflowClient, run_id: str, directory: StoragePath, task_name: str) -> None:
    """Log the model in `directory` to the run `run_id`, with the signature of the task `task_name`.

    A run has at most one model: a repeated call does nothing, unless the previous upload was interrupted.
    """
    logged_model = _get_or_create_logged_model(client, run_id)
    if logged_model.status == LoggedModelStatus.READY:
        return

    # The model has no input example on purpose: it would be a video path, and MLflow would try to predict on it.
    # This filter is permanent because `warnings.catch_warnings` is not safe in the background thread.
    warnings.filterwarnings("ignore", ".*An input example was not provided")
    input_schema = Schema([ColSpec(DataType.string, "video")])
    with tempfile.TemporaryDirectory() as staging_directory:
        mlflow.pyfunc.save_model(
            staging_directory,
            loader_module=LOADER_MODULE,
            mlflow_model=Model(run_id=run_id, model_id=logged_model.model_id),
            signature=ModelSignature(input_schema, _OUTPUT_SCHEMAS[task_name]),
            pip_requirements=[get_pip_requirement()],
        )
        filenames = [CONFIG_FILE, WEIGHTS_FILE]
        if (directory / TRAINING_VIDEOS_FILE).is_file():
            filenames.append(TRAINING_VIDEOS_FILE)
        for filename in filenames:
            Path(staging_directory, filename).write_bytes((directory / filename).read_bytes())
        client.log_model_artifacts(logged_model.model_id, staging_directory)
    client.finalize_logged_model(logged_model.model_id, "READY")


def _get_or_create_logged_model(client: MlflowClient, run_id: str) -> LoggedModel:
    run = client.get_run(run_id)
    if run.outputs and run.outputs.model_outputs:
        return client.get_logged_model(run.outputs.model_outputs[0].model_id)
    logged_model = client.create_logged_model(run.info.experiment_id, MODEL_NAME, run_id, params=run.data.params)
    client.log_outputs(run_id, [LoggedModelOutput(logged_model.model_id, step=0)])
    return logged_model
