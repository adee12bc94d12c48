import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kinoray.errors import UserError
from kinoray.loading import open_model
from kinoray.tasks.classification import align_labels
from tests.support.datasets import preprocess
from tests.support.training import (
    create_cpu_worker,
    create_job,
    load_batch,
    make_tsm_config,
    read_weights,
    train_locally,
)


def load_training_clips(config, step_count):
    """Return the clips of the first `step_count` batches of `config`, and the class name of each target."""
    job = create_job(config)
    batches = [load_batch(job, step) for step in range(step_count)]
    clips = torch.cat([inputs["clips"] for inputs, _ in batches]).numpy()
    class_indices = torch.cat([targets for _, targets in batches]).argmax(1)
    return clips, [job.task.classes[index] for index in class_indices]


@pytest.fixture(scope="module")
def flip_samples(dataset, tmp_path_factory):
    """The same 48 training samples without and with `--flip-pairs left right`."""
    out = tmp_path_factory.mktemp("run")
    original_clips, original_labels = load_training_clips(make_tsm_config(dataset, out), step_count=12)
    clips, labels = load_training_clips(make_tsm_config(dataset, out, flip_pairs=("left", "right")), step_count=12)
    return SimpleNamespace(
        original_clips=original_clips,
        original_labels=original_labels,
        clips=clips,
        labels=labels,
        is_flipped=(clips != original_clips).any(axis=(1, 2, 3, 4)),
    )


def test_flip_pairs_flips_about_half_of_the_clips(flip_samples):
    is_flipped = flip_samples.is_flipped
    assert 10 < is_flipped.sum() < 38
    assert np.array_equal(flip_samples.clips[is_flipped], flip_samples.original_clips[is_flipped][:, :, :, ::-1])


def test_flip_pairs_swaps_the_labels_of_flipped_clips(flip_samples):
    swapped = {"left": "right", "right": "left", "up": "up", "down": "down"}
    expected = [
        swapped[label] if is_flipped else label
        for label, is_flipped in zip(flip_samples.original_labels, flip_samples.is_flipped, strict=True)
    ]
    assert flip_samples.labels == expected


@pytest.mark.parametrize(
    ("flip_pairs", "message"),
    [
        (("left", "rihgt"), "Did you mean right"),
        (("left",), "pairs of distinct classes"),
        (("left", "left"), "pairs of distinct classes"),
    ],
)
def test_invalid_flip_pairs_are_rejected(dataset, tmp_path, flip_pairs, message):
    with pytest.raises(UserError, match=message):
        create_job(make_tsm_config(dataset, tmp_path, flip_pairs=flip_pairs))


def test_gaze_dataset_is_rejected(gaze_dataset, tmp_path):
    with pytest.raises(UserError, match="train saliency"):
        create_job(make_tsm_config(gaze_dataset, tmp_path))


def validate_logits(task, logits):
    """Validate a model that returns the rows of `logits` for the validation videos."""
    model = SimpleNamespace(predict_logits=lambda videos, worker: iter(np.float32(logits)))
    return task.validate(model, create_cpu_worker(), heartbeat=lambda: None)


@pytest.mark.parametrize(
    ("best_metric", "expected"), [("auto", "accurate"), ("macro_f1", "accurate"), ("loss", "calibrated")]
)
def test_best_metric_ranks_the_validations(dataset, tmp_path, best_metric, expected):
    task = create_job(make_tsm_config(dataset, tmp_path, best_metric=best_metric)).task
    logits = {"accurate": np.diag([9, 9, 9, -90]), "calibrated": np.diag([9, 9, -1, -1])}
    assert max(logits, key=lambda name: validate_logits(task, logits[name]).sort_key) == expected


def test_non_finite_logits_give_a_non_finite_sort_key(dataset, tmp_path):
    task = create_job(make_tsm_config(dataset, tmp_path)).task
    assert not np.isfinite(validate_logits(task, np.full((4, 4), np.nan)).sort_key).all()


def test_labels_are_reordered_to_the_model_classes():
    labels = np.array([[1, 0, 0], [0, 1, 0]], bool)
    aligned = align_labels(labels, dataset_classes=["a", "b", "unused"], model_classes=["b", "a"])
    assert aligned.tolist() == [[False, True], [True, False]]


def test_label_that_the_model_lacks_is_rejected():
    with pytest.raises(UserError, match="does not have these classes of the dataset: b"):
        align_labels(np.eye(2, dtype=bool), dataset_classes=["a", "b"], model_classes=["a", "c"])


@pytest.fixture(scope="module")
def multi_label_run(ray_cluster, video_directory, tmp_path_factory):
    """A balanced run in which a quarter of the videos have the labels "rare" and "upright", and the rest "common"."""
    directory = tmp_path_factory.mktemp("multi_label")
    source = Path(shutil.copytree(video_directory, directory / "videos"))
    rows = ["path,labels,split"]
    for path in source.rglob("*.mp4"):
        split, direction, _ = path.relative_to(source).parts
        rows.append(f"{path.relative_to(source)},{'upright|rare' if direction == 'up' else 'common'},{split}")
    (source / "labels.csv").write_text("\n".join(rows))
    dataset = preprocess(source, directory / "shards")
    job, state = train_locally(make_tsm_config(dataset, directory / "run", balanced=True, label_smoothing=0))
    return SimpleNamespace(dataset=dataset, job=job, state=state, directory=directory / "run")


def test_multi_label_is_saved_with_the_model(multi_label_run):
    assert open_model(str(multi_label_run.directory / "best")).metadata.multi_label


def test_multi_label_loss_is_summed_binary_cross_entropy(multi_label_run):
    logits = torch.tensor([[0.0, 2.0, -1.0]])
    targets = torch.tensor([[0.0, 1.0, 1.0]])
    loss = multi_label_run.job.task.compute_loss(logits, targets)["loss"]
    assert loss.item() == pytest.approx(np.log(2) + np.log1p(np.exp(-2)) + np.log1p(np.exp(1)))


def test_multi_label_validation_ranks_by_mean_average_precision(multi_label_run):
    """The video with two labels ranks first for "common", second for "rare", and last for "upright"."""
    task = multi_label_run.job.task
    assert task.classes == ["common", "rare", "upright"]
    common_logits = iter([[3, 9, 1], [2, 0, 2], [1, 0, 3]])

    def predict_logits(videos, worker):
        for video in videos:
            yield np.float32([4, 5, 0] if len(video.entry.labels) == 2 else next(common_logits))

    model = SimpleNamespace(predict_logits=predict_logits)
    validation = task.validate(model, create_cpu_worker(), heartbeat=lambda: None)
    expected = np.mean([(1 / 2 + 2 / 3 + 3 / 4) / 3, 1 / 2, 1 / 4])
    assert validation.metrics["map"] == pytest.approx(expected)
    assert validation.sort_key[0] == validation.metrics["map"]


def test_multi_label_run_records_the_map_of_its_last_model(multi_label_run):
    model = open_model(str(multi_label_run.directory / "last"))
    validation = multi_label_run.job.task.validate(model, create_cpu_worker(), heartbeat=lambda: None)
    assert multi_label_run.state.last["map"] == pytest.approx(validation.metrics["map"])


def test_balanced_sampling_draws_each_class_equally_often(multi_label_run):
    sampler = multi_label_run.job.create_batch_sampler()
    samples = [sample for step in range(150) for sample in sampler.get_batch(step)]
    label_counts = Counter(len(multi_label_run.dataset[sample.video_index].entry.labels) for sample in samples)
    assert 0.6 < label_counts[2] / len(samples) < 0.73  # These videos hold two of the three classes.


def test_fine_tuning_keeps_a_multi_label_head(multi_label_run, tmp_path):
    config = make_tsm_config(multi_label_run.dataset, tmp_path, tune_from=str(multi_label_run.directory / "best"))
    expected = read_weights(multi_label_run.directory, "best")["head.weight"]
    assert torch.equal(create_job(config).model.head.weight, expected)
