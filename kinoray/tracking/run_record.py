"""Reads and writes run.json, which identifies a run directory and links it to its MLflow run."""

from dataclasses import asdict, dataclass
from typing import Any

from kinoray.errors import check_format_version
from kinoray.locking import OutputKind, is_output_directory
from kinoray.storage import StoragePath

FORMAT_VERSION = 1
RUN_RECORD_FILENAME = "run.json"


@dataclass(frozen=True)
class RunRecord:
    """The content of run.json. The field names are the stored keys.

    Attributes:
        job: The name of the model family, as in `kinoray train <job>`.
        key: A random identifier, which is also a tag of the MLflow run.
        data: The URI of the dataset.
        data_digest: The digest of the dataset version that the run started with.
        settings: The hyperparameters, which a resumed run must repeat.
    """

    job: str
    key: str
    data: str
    data_digest: str
    settings: dict[str, Any]


def read_run_record(directory: StoragePath) -> RunRecord | None:
    """Return the record of the run in `directory`, or None if `directory` is not a run directory or has no record."""
    path = directory / RUN_RECORD_FILENAME
    if not (is_output_directory(directory, OutputKind.RUN) and path.is_file()):
        return None
    stored = path.read_json()
    check_format_version(stored["format_version"], FORMAT_VERSION, directory)
    return RunRecord(
        job=stored["job"],
        key=stored["key"],
        data=stored["data"],
        data_digest=stored["data_digest"],
        settings=stored["settings"],
    )


def write_run_record(directory: StoragePath, record: RunRecord) -> None:
    """Write `record` to run.json in `directory`."""
    (directory / RUN_RECORD_FILENAME).write_json({"format_version": FORMAT_VERSION, **asdict(record)})


def get_stage_key(run_key: str, stage: str) -> str:
    """Return the key of the child MLflow run for `stage` of the multi-stage run with key `run_key`."""
    return f"{run_key}-{stage}"
