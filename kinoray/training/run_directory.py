"""The identity of a run: its directory, its dataset version, and whether a command may resume it."""

import uuid
from dataclasses import dataclass, replace
from typing import Self

from kinoray.config.train import TrainConfig
from kinoray.console import print_warning
from kinoray.data.dataset import Dataset
from kinoray.errors import format_changed_options, require
from kinoray.hashing import compute_digest
from kinoray.storage import StoragePath
from kinoray.tracking.run_record import RunRecord, get_stage_key, read_run_record, write_run_record

_NEW_RUN_HINT = "To start a new run, give another --out."


@dataclass(frozen=True)
class Run:
    """A training run, or one stage of it.

    Attributes:
        family_name: The name of the model family.
        config: The training options.
        directory: Holds the checkpoints, the models and run.json.
        dataset: The version of the dataset that the run started with.
        key: Links the directory to its MLflow run.
        stage_name: The name of the stage, if the family has stages.
    """

    family_name: str
    config: TrainConfig
    directory: StoragePath
    dataset: Dataset
    key: str
    stage_name: str | None = None

    def write_record(self) -> None:
        """Write run.json, against which `open_run` checks later commands."""
        record = RunRecord(
            job=self.family_name,
            key=self.key,
            data=self.dataset.directory.uri,
            data_digest=self.dataset.manifest.digest,
            settings=self.config.get_hyperparameters(),
        )
        write_run_record(self.directory, record)

    def create_nested_run(self, name: str, config: TrainConfig, directory: StoragePath, parent_run_id: str) -> Self:
        """Return the run of the stage `name`, with its `config` and `directory`, nested under `parent_run_id`."""
        return replace(
            self,
            config=replace(config, name=name, parent_run=parent_run_id),
            directory=directory,
            key=get_stage_key(self.key, name),
            stage_name=name,
        )


def open_run(family_name: str, config: TrainConfig) -> Run:
    """Return the new or resumed run that `config` describes for the family `family_name`. Nothing is written.

    Raises:
        UserError: If the directory holds a run of another family, with other hyperparameters, or on other data.
    """
    dataset = Dataset(config.data, cache_gb=config.cache_gb)
    config_digest = compute_digest(config.get_hyperparameters(), dataset.manifest.digest)
    directory = StoragePath.parse(config.out or f"runs/{family_name}-{config_digest[:8]}")
    record = read_run_record(directory)
    if record is None:
        return Run(family_name, config, directory, dataset, key=uuid.uuid4().hex)

    require(record.job == family_name, f"{directory} holds a {record.job} run. {_NEW_RUN_HINT}")
    # An option that was added after the run started had its default value.
    previous_hyperparameters = type(config)().get_hyperparameters(include_defaults=True) | record.settings
    changes = format_changed_options(previous_hyperparameters, config.get_hyperparameters(include_defaults=True))
    require(not changes, f"{directory} holds a run with different options: {changes}. {_NEW_RUN_HINT}")

    if record.data_digest != dataset.manifest.digest:
        require(
            dataset.get_version_path(record.data_digest).is_file(),
            f"{directory} holds a run on a different dataset: --data was {record.data}, "
            f"with the digest {record.data_digest}. {_NEW_RUN_HINT}",
        )
        print_warning(
            f"{dataset.directory} has changed. This run continues on the version that it started with. {_NEW_RUN_HINT}"
        )
        dataset = Dataset(dataset.directory, record.data_digest, config.cache_gb)
    return Run(family_name, config, directory, dataset, key=record.key)
