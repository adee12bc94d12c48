"""The training loop, in this process and without Ray."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kinoray.errors import UserError
from kinoray.loading import open_model
from kinoray.training.checkpoint import CheckpointStore
from kinoray.training.events import Progress
from kinoray.training.trainer import Trainer
from kinoray.video.synthetic import render_videos
from tests.support.datasets import preprocess
from tests.support.training import (
    create_cpu_worker,
    create_job,
    load_batch,
    make_saliency_config,
    make_tsm_config,
    read_weights,
    train_locally,
)


@pytest.fixture(scope="module")
def motion_dataset(ray_cluster, tmp_path_factory):
    """Enough videos to learn the direction of motion, which no single frame shows."""
    directory = tmp_path_factory.mktemp("motion")
    render_videos(directory / "videos", {"train": 24, "val": 10}, 48, 16)
    return preprocess(directory / "videos", directory / "shards")


def measure_motion_accuracy(dataset, out, shift):
    config = make_tsm_config(
        dataset,
        out,
        shift=shift,
        shift_place="block",
        shift_div=4,
        crop_size=48,
        epochs=12,
        eval_freq=12,
        batch_size=8,
        optimizer="adamw",
        lr=0.005,
    )
    _, state = train_locally(config)
    return state.last["top1"]


def test_model_with_temporal_shift_learns_motion(motion_dataset, tmp_path):
    assert measure_motion_accuracy(motion_dataset, tmp_path, shift=True) > 0.8


def test_model_without_temporal_shift_does_not_learn_motion(motion_dataset, tmp_path):
    assert measure_motion_accuracy(motion_dataset, tmp_path, shift=False) < 0.5


@pytest.fixture(scope="module", params=["sgd", "adamw"])
def resumed_run(request, dataset, tmp_path_factory):
    """A run that was interrupted in step 7, in the middle of its second epoch, and an uninterrupted reference."""
    options = {"optimizer": request.param, "flip": True, "epochs": 3, "log_every": 1, "checkpoint_minutes": 0}
    reference_directory = tmp_path_factory.mktemp("reference")
    _, reference_state = train_locally(make_tsm_config(dataset, reference_directory, **options))

    def interrupt(event):
        if event == Progress(7):
            raise KeyboardInterrupt

    directory = tmp_path_factory.mktemp("resumed")
    config = make_tsm_config(dataset, directory, **options)
    with pytest.raises(KeyboardInterrupt):
        train_locally(config, interrupt)
    events = []
    _, state = train_locally(config, events.append)
    return SimpleNamespace(
        directory=directory,
        state=state,
        events=events,
        reference_directory=reference_directory,
        reference_state=reference_state,
    )


def test_resumed_run_starts_at_the_interrupted_step(resumed_run):
    assert resumed_run.events[0] == Progress(7)


def test_resumed_run_has_the_same_metrics(resumed_run):
    assert resumed_run.state.best == resumed_run.reference_state.best
    assert resumed_run.state.last == resumed_run.reference_state.last


@pytest.mark.parametrize("which", ["last", "best"])
def test_resumed_run_has_identical_weights(resumed_run, which):
    expected = read_weights(resumed_run.reference_directory, which)
    torch.testing.assert_close(read_weights(resumed_run.directory, which), expected, atol=0, rtol=0)


def test_only_the_last_two_checkpoints_are_retained(resumed_run):
    names = sorted(path.name for path in (resumed_run.directory / "checkpoints").iterdir())
    assert names == ["step-000000011.safetensors", "step-000000012.safetensors"]


def test_learning_rate_drops_on_at_most_two_plateaus(dataset, trained_model_directory, tmp_path):
    config = make_tsm_config(
        dataset,
        tmp_path,
        tune_from=trained_model_directory,
        batch_norm="frozen",
        lr=1e-30,  # so low that no validation improves
        lr_type="plateau",
        warmup_epochs=0,
        epochs=8,
        steps_per_epoch=1,
    )
    _, state = train_locally(config)
    factors = [point["lr"] / config.lr for point in state.curves if "lr" in point]
    assert factors == pytest.approx([1, 1, 1, 0.1, 0.1, 0.01, 0.01, 0.01])


def test_gradient_accumulation_gives_the_same_weights(dataset, trained_model_directory, tmp_path):
    options = {"tune_from": trained_model_directory, "batch_norm": "frozen", "dropout": 0, "batch_size": 5, "epochs": 1}
    train_locally(make_tsm_config(dataset, tmp_path / "whole", accumulate=1, **options))
    train_locally(make_tsm_config(dataset, tmp_path / "accumulated", accumulate=3, **options))

    expected = read_weights(tmp_path / "whole")
    initial_weights = read_weights(trained_model_directory, "")
    assert (expected["head.weight"] - initial_weights["head.weight"]).abs().max() > 1e-3
    torch.testing.assert_close(read_weights(tmp_path / "accumulated"), expected, atol=1e-5, rtol=0)


def test_gradient_norm_is_clipped(dataset, tmp_path):
    config = make_tsm_config(
        dataset, tmp_path, batch_size=16, epochs=1, lr=1, head_lr=5, warmup_epochs=0, weight_decay=0, clip_gradient=0.01
    )
    initial_parameters = dict(create_job(config).model.named_parameters())
    job, _ = train_locally(config)  # a single step
    learning_rates = {"head.weight": 5, "head.bias": 10}
    gradients = [
        (initial_parameters[name] - parameter).flatten() / learning_rates.get(name, 1)
        for name, parameter in job.model.named_parameters()
    ]
    assert torch.cat(gradients).norm().item() == pytest.approx(0.01, rel=1e-2)


@pytest.fixture(scope="module")
def partial_batch_norm_weights(dataset, trained_model_directory, tmp_path_factory):
    """The weights after fine-tuning with `--batch-norm partial` and new non-local blocks."""
    out = tmp_path_factory.mktemp("partial")
    train_locally(
        make_tsm_config(
            dataset, out, tune_from=trained_model_directory, batch_norm="partial", non_local=True, crop_size=48
        )
    )
    return read_weights(out)


@pytest.mark.parametrize("tensor_name", ["running_mean", "weight", "bias"])
def test_partial_batch_norm_updates_only_the_first_pretrained_layer(
    partial_batch_norm_weights, trained_model_directory, tensor_name
):
    initial_weights = read_weights(trained_model_directory, "")
    layers = [key.removesuffix(".running_mean") for key in initial_weights if key.endswith(".running_mean")]
    keys = [f"{layer}.{tensor_name}" for layer in layers]
    changed_keys = [key for key in keys if not torch.equal(initial_weights[key], partial_batch_norm_weights[key])]
    assert changed_keys == [f"backbone.conv1.1.{tensor_name}"]


def test_partial_batch_norm_trains_new_layers(partial_batch_norm_weights):
    assert partial_batch_norm_weights["backbone.layer2.non_local0.norm.weight"].abs().max() > 0  # initially zero


def test_batch_norm_statistics_equal_those_of_the_first_batch(gaze_dataset, tmp_path):
    job, _ = train_locally(make_saliency_config(gaze_dataset, tmp_path, steps_per_epoch=1, lr=0, val_clips=1))
    saved_variance = read_weights(tmp_path)["encoder.0.0.1.running_var"]
    activations = []
    job.model.get_submodule("encoder.0.0.1").register_forward_pre_hook(lambda _, inputs: activations.extend(inputs))
    inputs, _ = load_batch(job, step=0)
    with torch.no_grad():
        job.model.eval()(**inputs)
    torch.testing.assert_close(saved_variance, activations[0].var((0, 2, 3, 4)))


def test_training_stops_early_without_improvement(dataset, trained_model_directory, tmp_path):
    config = make_tsm_config(
        dataset, tmp_path, tune_from=trained_model_directory, lr=0, batch_norm="frozen", epochs=30, patience=2
    )
    _, state = train_locally(config)
    assert (state.step, state.best["epoch"], state.last["epoch"], state.finished) == (12, 1, 3, True)


@pytest.fixture(scope="module")
def six_epoch_run(dataset, tmp_path_factory):
    return train_locally(make_tsm_config(dataset, tmp_path_factory.mktemp("run"), epochs=6, lr=0.1))


def test_best_epoch_has_the_highest_accuracy_and_then_the_lowest_loss(six_epoch_run):
    _, state = six_epoch_run
    sort_keys = [(point["val/top1"], -point["val/loss"]) for point in state.curves if "val/top1" in point]
    assert state.best["epoch"] == 1 + sort_keys.index(max(sort_keys))


def test_best_directory_holds_the_model_of_the_best_epoch(six_epoch_run):
    job, state = six_epoch_run
    model = open_model((job.directory / "best").uri)
    validation = job.task.validate(model, create_cpu_worker(), heartbeat=lambda: None)
    assert validation.metrics["loss"] == pytest.approx(state.best["loss"])


@pytest.fixture(scope="module")
def diverged_run(dataset, tmp_path_factory):
    """A run that failed because one sample of step 6 had a NaN target."""
    directory = tmp_path_factory.mktemp("diverged")
    job = create_job(make_tsm_config(dataset, directory))
    bad_sample = job.create_batch_sampler().get_batch(5)[2]
    load_sample = job.task.load_sample

    def load_corrupted_sample(sample, out):
        target = load_sample(sample, out)
        return np.full_like(target, np.nan) if sample == bad_sample else target

    job.task.load_sample = load_corrupted_sample
    with pytest.raises(UserError) as error:
        Trainer(job, create_cpu_worker()).fit()
    return SimpleNamespace(job=job, message=str(error.value), video_id=dataset[bad_sample.video_index].id)


def test_non_finite_loss_error_names_the_step_and_the_video(diverged_run):
    assert f"not finite at step 6, on {diverged_run.video_id}. " in diverged_run.message


def test_non_finite_loss_leaves_the_last_checkpoint_and_model_intact(diverged_run):
    directory = diverged_run.job.directory
    assert CheckpointStore(directory).read_state().step == 4
    assert all(tensor.isfinite().all() for tensor in read_weights(directory.uri).values())
