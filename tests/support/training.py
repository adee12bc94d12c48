"""Tiny training configs, and functions that train them with and without Ray."""

from dataclasses import replace
from pathlib import Path

import safetensors.torch
import torch

from kinoray.device import WorkerContext
from kinoray.loading import open_model
from kinoray.locking import OutputKind, lock_output_directory
from kinoray.models.registry import get_family, list_families
from kinoray.training.events import ignore_event
from kinoray.training.run import create_jobs, train_model
from kinoray.training.run_directory import open_run
from kinoray.training.trainer import Trainer, run_training

# timm's smallest ResNet, trained from scratch. An epoch of the `dataset` fixture has 4 steps.
TINY_TSM_OPTIONS = {
    "arch": "test_resnet",
    "weights": "none",
    "crop_size": 32,
    "num_segments": 4,
    "batch_size": 4,
    "epochs": 2,
    "eval_freq": 1,
    "frozen_stages": None,
    "precision": "fp32",
}
TINY_TSM_ARGUMENTS = [
    argument for name, value in TINY_TSM_OPTIONS.items() for argument in (f"--{name.replace('_', '-')}", str(value))
]
TINY_SALIENCY_OPTIONS = {
    "num_frames": 4,
    "height": 32,
    "width": 64,
    "batch_size": 2,
    "epochs": 1,
    "steps_per_epoch": 2,
    "precision": "fp32",
}


def make_config(family_name, dataset, out, **overrides):
    """Return the default preset of a family, for `dataset` and the run directory `out`."""
    return replace(get_family(family_name).default_config, data=dataset.directory.uri, out=str(out), **overrides)


def make_tsm_config(dataset, out, **overrides):
    return make_config("tsm", dataset, out, **TINY_TSM_OPTIONS | overrides)


def make_saliency_config(dataset, out, **overrides):
    return make_config("saliency", dataset, out, **TINY_SALIENCY_OPTIONS | overrides)


def get_config_family(config):
    return next(family for family in list_families().values() if type(family.default_config) is type(config))


def create_cpu_worker(precision="fp32"):
    return WorkerContext.initialize(precision, device=torch.device("cpu"))


def create_job(config):
    """Return the job of a single-stage `config`, or that of the first stage. Nothing is written."""
    config.validate()
    family = get_config_family(config)
    _, job = next(create_jobs(family, open_run(family.name, config), open_model))
    return job


def train_locally(config, report=ignore_event):
    """Train in this process, without Ray or MLflow. Return the job and the final state."""
    job = create_job(config)
    with lock_output_directory(job.directory, OutputKind.RUN):
        return job, run_training(job, create_cpu_worker(config.precision), report)


def train_with_ray(config):
    """Train as `kinoray train` does, and return the summary. Needs the `ray_cluster` fixture."""
    config.validate()
    return train_model(get_config_family(config), config, open_model)


def read_weights(run_directory, which="last"):
    """Return the state dict of the model in the subdirectory `which` of a run."""
    return safetensors.torch.load_file(Path(run_directory, which, "model.safetensors"))


def load_batch(job, step):
    """Return the named inputs and the targets of the global batch of `job` at `step`."""
    samples = job.create_batch_sampler().get_batch(step)
    shapes = job.task.input_spec.input_shapes
    inputs = {name: torch.empty(len(samples), *shape, dtype=torch.uint8) for name, shape in shapes.items()}
    targets = []
    for index, sample in enumerate(samples):
        out = {name: tensor[index].numpy() for name, tensor in inputs.items()}
        targets.append(torch.from_numpy(job.task.load_sample(sample, out)))
    return inputs, torch.stack(targets)


def run_two_steps(job):
    """Train `job` for two steps. Return the last inputs, and the trainable parameters that had only zero gradients."""
    trainer = Trainer(job, create_cpu_worker())
    names_without_gradient = set()
    for name, parameter in job.model.named_parameters():
        if parameter.requires_grad:
            names_without_gradient.add(name)

            def record_gradient(gradient, name=name):
                if gradient.any():
                    names_without_gradient.discard(name)

            parameter.register_hook(record_gradient)
    for step in range(2):
        inputs, targets = load_batch(job, step)
        assert trainer.train_step(inputs, targets, learning_rate=1e-3)["loss"].isfinite().all()
    return inputs, names_without_gradient
