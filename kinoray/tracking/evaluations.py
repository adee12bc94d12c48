"""Logs an evaluation to the MLflow run that trained the model, under a name that identifies the test protocol."""

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kinoray.console import print_info, print_warning
from kinoray.errors import UserError
from kinoray.locking import OutputKind, is_output_directory
from kinoray.models.location import is_mlflow_uri
from kinoray.storage import StoragePath
from kinoray.tasks.metric_formats import split_intervals
from kinoray.tracking.run_record import get_stage_key, read_run_record
from kinoray.tracking.store import create_client, find_run, is_store_missing, translate_mlflow_errors

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run


def log_evaluation(
    model: str,
    split: str,
    protocol: Sequence[str],
    data_digest: str,
    results: Mapping[str, Any],
    artifact_directory: StoragePath,
) -> None:
    """Log an evaluation under `eval/<split>/<protocol>`. A model that no run trained is skipped.

    The results have already been printed, so an MLflow failure only produces a warning.

    Args:
        model: The model as named on the command line: a directory or an MLflow URI.
        split: The split that was evaluated.
        protocol: The parts of the protocol name, such as `["twice", "3-crop"]`.
        data_digest: The digest of the evaluated dataset. It is part of the name if the run trained on another.
        results: The results, of which the numbers and the bounds of the intervals are logged as metrics.
        artifact_directory: A local directory with the tables and plots to upload.
    """
    run_key = None
    is_last_model = False
    if not is_mlflow_uri(model):
        model_path = StoragePath.parse(model)
        run_directory = get_run_directory(model_path)
        is_last_model = run_directory != model_path and model_path.name == "last"
        run_key = _read_run_key(run_directory)
        if run_key is None:
            return

    try:
        with translate_mlflow_errors():
            client = None if is_store_missing() else create_client()
            run = _find_training_run(client, model, run_key) if client else None
            if client is None or run is None:
                print_info(f"The MLflow store has no run for {model}, so the results are not logged.")
                return

            name_parts = list(protocol)
            if is_last_model:
                name_parts.insert(0, "last")
            if run.data.params.get("data_digest") != data_digest:
                name_parts.append(f"on-{data_digest[:8]}")
            prefix = f"eval/{split}/{'_'.join(name_parts)}"
            _log_metrics(client, run.info.run_id, prefix, results)
            client.log_artifacts(run.info.run_id, artifact_directory.uri, prefix)
            print_info(f"Logged the results to the MLflow run of {model} as {prefix}.")
    except UserError as error:
        print_warning(f"The results were not logged to MLflow. {error}")


def get_run_directory(model_path: StoragePath) -> StoragePath:
    """Return the parent for RUN/best and RUN/last, and `model_path` itself otherwise."""
    if model_path.name in ("best", "last") and not is_output_directory(model_path, OutputKind.RUN):
        return model_path.parent
    return model_path


def _read_run_key(directory: StoragePath) -> str | None:
    """Return the key of the run or stage in `directory`, or None if it holds neither."""
    record = read_run_record(directory)
    if record is not None:
        return record.key
    if not is_output_directory(directory, OutputKind.RUN):
        return None
    # The directory of a stage has no record. It is a subdirectory of the multi-stage run, which has one.
    parent_record = read_run_record(directory.parent)
    if parent_record is None:
        return None
    return get_stage_key(parent_record.key, directory.name)


def _find_training_run(client: MlflowClient, model: str, run_key: str | None) -> Run | None:
    """Return the run with `run_key`, or without a key, the run that logged the model URI `model`."""
    if run_key is not None:
        return find_run(client, run_key)
    from mlflow.models import Model

    run_id = model.split("/")[1] if model.startswith("runs:/") else Model.load(model).run_id
    return client.get_run(run_id) if run_id else None


def _log_metrics(client: MlflowClient, run_id: str, prefix: str, results: Mapping[str, Any]) -> None:
    from mlflow.entities import Metric

    timestamp_ms = int(time.time() * 1000)
    values = split_intervals(results)
    values |= {f"unshared_{name}": value for name, value in split_intervals(results["unshared"] or {}).items()}
    metrics = [
        Metric(f"{prefix}/{name}", float(value), timestamp_ms, step=0)
        for name, value in values.items()
        if isinstance(value, int | float)
    ]
    client.log_batch(run_id, metrics)
