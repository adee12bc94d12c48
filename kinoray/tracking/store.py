"""The MLflow tracking store: connecting, looking up experiments, runs and models, and recording provenance.

MLflow takes seconds to import, so this package imports it inside the functions that need it.
"""

import json
import logging
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kinoray.cluster.environment import configure_mlflow_environment
from kinoray.cluster.services import DEFAULT_TRACKING_STORE, get_tracking_file, get_tracking_uri, redact_credentials
from kinoray.errors import UserError, require
from kinoray.storage import StoragePath

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

# The tag that holds the key from run.json or sweep.json, which links an output directory to its MLflow run.
RUN_KEY_TAG = "kinoray.run"

# The experiment kind selects the pages that the MLflow UI shows.
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}
# MLflow lets the exceptions of its database, HTTP and S3 clients propagate unwrapped.
_MLFLOW_ERROR_PACKAGES = ("mlflow", "sqlalchemy", "requests", "urllib3", "botocore", "boto3")


def check_store_persistent() -> None:
    """Raise UserError if the store is a SQLite file in a directory that is deleted when the job ends."""
    tracking_file = get_tracking_file()
    if tracking_file is not None:
        StoragePath.parse(tracking_file).check_persistent("MLFLOW_TRACKING_URI")


def is_store_missing() -> bool:
    """Return whether the store is a SQLite file that does not exist. Connecting would create that file."""
    tracking_file = get_tracking_file()
    return tracking_file is not None and not tracking_file.exists()


def create_client() -> MlflowClient:
    """Return a client for MLFLOW_TRACKING_URI, or for the default SQLite store if that variable is not set."""
    check_store_persistent()
    configure_mlflow_environment()  # MLflow reads its environment variables on import.
    import mlflow

    for logger_name in ("mlflow", "alembic", "urllib3"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    return mlflow.MlflowClient(get_tracking_uri())


def find_run(client: MlflowClient, run_key: str) -> Run | None:
    """Return the run that is tagged with `run_key` in any experiment, or None if there is none."""
    return _find_latest_run(client, f"tags.`{RUN_KEY_TAG}` = '{run_key}'")


def get_or_create_experiment(client: MlflowClient, name: str) -> str:
    """Return the ID of the experiment `name`, creating it if necessary. Raise UserError if it was deleted."""
    experiment = client.get_experiment_by_name(name)
    if experiment is not None:
        require(
            experiment.lifecycle_stage == "active",
            f"The MLflow experiment {name} was deleted. Pass a different --experiment, or restore it with "
            f"`mlflow experiments restore -x {experiment.experiment_id}`, with MLFLOW_TRACKING_URI set to its store.",
        )
        return experiment.experiment_id

    # Without an explicit artifact location, a SQLite store writes its artifacts to ./mlruns.
    tracking_file = get_tracking_file()
    artifact_location = (tracking_file.parent / "artifacts").as_uri() if tracking_file else None
    return client.create_experiment(name, artifact_location, _EXPERIMENT_TAGS)


def get_latest_runs_path() -> str:
    """Return the URL path of the run table that lists the latest run, or "" if the store has no runs.

    The home page of the MLflow UI and the default page of an experiment are designed for language models.
    """
    with translate_mlflow_errors():
        latest_run = _find_latest_run(create_client())
    if latest_run is None:
        return ""
    return f"/#/experiments/{latest_run.info.experiment_id}/runs?workflowType=machine_learning"


def download_model(uri: str, directory: str) -> str:
    """Download the model at the `runs:/` or `models:/` `uri` into `directory`, and return its local path."""
    with translate_mlflow_errors():
        tracking_uri = create_client().tracking_uri
        import mlflow

        # MLflow resolves the source of a registered model through the global tracking URI.
        mlflow.set_tracking_uri(tracking_uri)
        return mlflow.artifacts.download_artifacts(uri, dst_path=directory)


@contextmanager
def translate_mlflow_errors() -> Iterator[None]:
    """Re-raise exceptions from MLflow and its backends as UserError, with credentials redacted."""
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith(_MLFLOW_ERROR_PACKAGES):
            raise
        raise UserError(
            f"MLflow: {redact_credentials(error)} "
            f"(The tracking store is MLFLOW_TRACKING_URI, or {DEFAULT_TRACKING_STORE} if that is not set.)"
        ) from None


def _find_latest_run(client: MlflowClient, filter_string: str = "") -> Run | None:
    page = client.search_experiments()
    experiments = list(page)
    while page.token:
        page = client.search_experiments(page_token=page.token)
        experiments.extend(page)

    experiment_ids = [experiment.experiment_id for experiment in experiments]
    runs = client.search_runs(experiment_ids, filter_string, max_results=1)
    return runs[0] if runs else None


def get_version_tags() -> dict[str, str]:
    """Return MLflow tags with the package version and, for a git checkout or a git installation, the commit."""
    tags = {"kinoray.version": metadata.version("kinoray")}
    commit = _get_commit()
    if commit:
        tags["mlflow.source.git.commit"] = commit
    return tags


def get_pip_requirement() -> str:
    """Return the requirement for this installation in `pip freeze` format.

    With the package name alone, pip would search an index that this installation may not have come from.
    """
    direct_url = _read_direct_url()
    if not direct_url:
        return f"kinoray=={metadata.version('kinoray')}"
    vcs_info = direct_url.get("vcs_info")
    if vcs_info:
        return f"kinoray @ {vcs_info['vcs']}+{direct_url['url']}@{vcs_info['commit_id']}"
    return f"kinoray @ {direct_url['url']}"


def _get_commit() -> str | None:
    repository_root = Path(__file__).parents[2]
    if (repository_root / ".git").exists() and shutil.which("git"):
        command = ["git", "-C", str(repository_root), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    return _read_direct_url().get("vcs_info", {}).get("commit_id")


def _read_direct_url() -> dict[str, Any]:
    """Return pip's record of the installation source (PEP 610), or {} if there is none."""
    # A checkout on sys.path adds a second distribution, an egg-info that has no direct_url.json.
    for distribution in metadata.distributions(name="kinoray"):
        text = distribution.read_text("direct_url.json")
        if text:
            return json.loads(text)
    return {}
