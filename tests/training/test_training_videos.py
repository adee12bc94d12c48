"""A model records its training videos and those of its source models, and validation leaves them out."""

import shutil
from dataclasses import replace

import pytest

from kinoray import ClipDataset, load_model
from kinoray.data.descriptors import read_fingerprints
from kinoray.errors import UserError
from kinoray.models.location import TRAINING_VIDEOS_FILE
from kinoray.models.serialization import write_model
from kinoray.storage import StoragePath
from kinoray.tasks.holdout import TrainingVideos
from kinoray.training.checkpoint import CheckpointStore
from kinoray.training.events import Progress
from kinoray.training.trainer import Trainer
from tests.support.models import make_fusion_config
from tests.support.training import (
    create_cpu_worker,
    create_job,
    make_saliency_config,
    make_tsm_config,
    train_locally,
    train_with_ray,
)


def get_fingerprint_set(dataset, video_indices):
    return set(map(bytes, read_fingerprints(dataset, video_indices)))


def write_source_model(config, dataset, val_video_count):
    """Write the untrained model of `config`, with the first `val_video_count` val videos as its training videos.

    With None, it has no fingerprints. Return its directory.
    """
    job = create_job(config)
    training_videos = None
    if val_video_count is not None:
        training_videos = TrainingVideos(read_fingerprints(dataset, dataset.get_split_indices("val")[:val_video_count]))
    job.model.metadata = replace(job.model.metadata, training_videos=training_videos)
    write_model(job.directory, job.model)
    return job.directory.uri


@pytest.fixture
def create_tsm_source(dataset, tmp_path):
    return lambda count: write_source_model(make_tsm_config(dataset, tmp_path / "source"), dataset, count)


def test_saved_model_has_the_fingerprints_of_its_train_split(dataset, trained_model_directory):
    training_videos = load_model(trained_model_directory).metadata.training_videos
    expected = get_fingerprint_set(dataset, dataset.get_split_indices("train"))
    assert set(map(bytes, training_videos.fingerprints)) == expected
    assert training_videos.is_complete


def test_fine_tuned_model_inherits_fingerprints(dataset, create_tsm_source, tmp_path):
    job = create_job(make_tsm_config(dataset, tmp_path / "run", tune_from=create_tsm_source(1)))
    expected = get_fingerprint_set(dataset, [*dataset.get_split_indices("train"), dataset.get_split_indices("val")[0]])
    assert set(map(bytes, job.model.metadata.training_videos.fingerprints)) == expected
    assert job.model.metadata.training_videos.is_complete


def test_validation_leaves_out_the_training_videos_of_the_source_model(dataset, create_tsm_source, tmp_path):
    job, state = train_locally(make_tsm_config(dataset, tmp_path / "run", tune_from=create_tsm_source(1), epochs=1))
    assert job.task.val_indices.tolist() == dataset.get_split_indices("val")[1:].tolist()
    assert state.excluded_train_count == 1


def test_saliency_validation_leaves_out_the_training_videos_of_the_source_model(gaze_dataset, tmp_path):
    source = write_source_model(make_saliency_config(gaze_dataset, tmp_path / "source"), gaze_dataset, 1)
    job = create_job(make_saliency_config(gaze_dataset, tmp_path / "run", tune_from=source))
    assert [gaze_dataset[index].id for index in job.task.val_indices] == ["val/b.mp4"]


@pytest.mark.parametrize("option_name", ["spatial", "temporal", "weights"])
def test_fusion_leaves_out_the_training_videos_of_a_reused_stream(dataset, tmp_path, option_name):
    stream_name = "temporal" if option_name == "temporal" else "spatial"
    source = write_source_model(make_fusion_config(dataset, tmp_path / "source", only=stream_name), dataset, 2)
    job = create_job(make_fusion_config(dataset, tmp_path / "run", temporal_weights="none", **{option_name: source}))
    assert job.task.val_holdout.excluded_train_count == 2


def test_model_fine_tuned_from_one_without_fingerprints_is_incomplete(dataset, create_tsm_source, tmp_path):
    job = create_job(make_tsm_config(dataset, tmp_path / "run", tune_from=create_tsm_source(None)))
    write_model(job.directory, job.model)
    assert not load_model(job.directory.uri).metadata.training_videos.is_complete


def test_run_without_a_remaining_validation_video_writes_nothing(dataset, tmp_path):
    source = write_source_model(make_fusion_config(dataset, tmp_path / "source", only="temporal"), dataset, 4)
    with pytest.raises(UserError, match="No video is left to score"):
        train_with_ray(make_fusion_config(dataset, tmp_path / "run", temporal=source))
    assert not (tmp_path / "run").exists()


def test_clip_dataset_leaves_out_the_training_videos_of_its_model(dataset, create_tsm_source):
    clip_dataset = ClipDataset(dataset.directory.uri, "val", like=create_tsm_source(1))
    assert [int(target) for _, target in clip_dataset] == [1, 2, 3]


def train_first_epoch(config):
    """Interrupt the run of `config` in its second epoch."""

    def interrupt(event):
        if event == Progress(5):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_locally(config, interrupt)


def test_resumed_run_keeps_the_fingerprints_of_a_replaced_source_model(dataset, create_tsm_source, tmp_path):
    config = make_tsm_config(dataset, tmp_path / "run", tune_from=create_tsm_source(1))
    train_first_epoch(config)
    create_tsm_source(0)
    assert create_job(config).task.val_holdout.excluded_train_count == 1


def test_best_score_that_included_training_videos_is_replaced(dataset, create_tsm_source, tmp_path):
    config = make_tsm_config(dataset, tmp_path / "run", tune_from=create_tsm_source(None))
    train_first_epoch(config)
    job = create_job(config)
    checkpoints = CheckpointStore(job.directory)
    trainer = Trainer(job, create_cpu_worker())
    state = checkpoints.restore(trainer.model, trainer.optimizer)
    checkpoints.save(replace(state, best_sort_key=[2.0]), trainer.model, trainer.optimizer)  # above any accuracy
    create_tsm_source(1)
    _, state = train_locally(config)
    assert state.best["epoch"] == 2


@pytest.fixture
def model_directory(trained_model_directory, tmp_path):
    return shutil.copytree(trained_model_directory, tmp_path / "model")


@pytest.mark.parametrize("size_bytes", [0, 100])
def test_truncated_fingerprint_file_is_rejected(model_directory, size_bytes):
    path = model_directory / TRAINING_VIDEOS_FILE
    path.write_bytes(path.read_bytes()[:size_bytes])
    with pytest.raises(UserError, match=f"{TRAINING_VIDEOS_FILE} is corrupt"):
        load_model(model_directory)


def test_fingerprints_of_another_version_are_ignored(model_directory, monkeypatch):
    monkeypatch.setattr("kinoray.models.serialization.FINGERPRINT_VERSION", 0)
    assert load_model(model_directory).metadata.training_videos is None


def test_model_without_fingerprints_does_not_keep_those_of_the_model_that_it_overwrites(model_directory):
    model = load_model(model_directory)
    model.metadata = replace(model.metadata, training_videos=None)
    write_model(StoragePath.parse(model_directory), model)
    assert load_model(model_directory).metadata.training_videos is None
