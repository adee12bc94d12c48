import pytest

from kinoray.config.train import TrainConfig
from kinoray.models.registry import get_family
from kinoray.training.optimizer import compute_learning_rate, create_optimizer, set_learning_rate
from kinoray.training.trainer import Trainer
from tests.support.training import create_cpu_worker, create_job, load_batch, make_saliency_config, make_tsm_config


def get_parameter_settings(model, optimizer):
    """Return the learning rate and the weight decay of each parameter of `model`, by name."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    return {
        names[parameter]: (group["lr"], group["weight_decay"])
        for group in optimizer.param_groups
        for parameter in group["params"]
    }


def get_tsm_parameter_settings(dataset, out, **overrides):
    """Return `get_parameter_settings` for a TSM model at a learning rate of 1 and a weight decay of 0.1."""
    job = create_job(make_tsm_config(dataset, out, non_local=True, crop_size=48, weight_decay=0.1, **overrides))
    optimizer = create_optimizer(job.model, job.config)
    set_learning_rate(optimizer, 1)
    return get_parameter_settings(job.model, optimizer)


def test_tsm_learning_rates_and_weight_decay(dataset, tmp_path):
    expected = {
        "backbone.conv1.0.weight": (1, 0.1),
        "backbone.bn1.weight": (1, 0),
        "backbone.bn1.bias": (1, 0),
        "backbone.layer2.non_local0.key.bias": (2, 0),
        "head.weight": (5, 0.1),
        "head.bias": (10, 0),
    }
    settings = get_tsm_parameter_settings(dataset, tmp_path, head_lr=5)
    assert {name: settings[name] for name in expected} == expected


def test_first_convolution_of_a_flow_model_has_a_higher_learning_rate(dataset, tmp_path):
    assert get_tsm_parameter_settings(dataset, tmp_path, modality="Flow")["backbone.conv1.0.weight"] == (5, 0.1)


def test_pretrained_head_has_the_base_learning_rate(dataset, trained_model_directory, tmp_path):
    settings = get_tsm_parameter_settings(dataset, tmp_path, tune_from=trained_model_directory, head_lr=5)
    assert settings["head.weight"] == (1, 0.1)


def test_constant_encoder_learning_rate_ignores_the_schedule(gaze_dataset, tmp_path):
    encoder_lr = get_family("saliency").presets["dhf1k"].encoder_lr
    job = create_job(make_saliency_config(gaze_dataset, tmp_path, optimizer="sgd", encoder_lr=encoder_lr))
    trainer = Trainer(job, create_cpu_worker())
    trainer.train_step(*load_batch(job, step=0), learning_rate=0.05)
    settings = get_parameter_settings(job.model, trainer.optimizer)
    assert {lr for name, (lr, _) in settings.items() if name.startswith("encoder.")} == {0.005}
    assert {lr for name, (lr, _) in settings.items() if name.startswith("decoder.")} == {0.05}


def test_step_schedule_in_epochs():
    config = get_family("tsm").presets["kinetics400"]
    learning_rates = [compute_learning_rate(step, 10, config) for step in (0, 199, 200, 400)]
    assert learning_rates == pytest.approx([0.02, 0.02, 0.002, 0.0002])


def test_step_schedule_in_steps():
    config = get_family("saliency").presets["dhf1k"]
    learning_rates = [compute_learning_rate(step, 100, config) for step in (0, 749, 750, 950)]
    assert learning_rates == pytest.approx([0.5, 0.5, 0.05, 0.005])


def test_cosine_schedule_with_warmup():
    config = TrainConfig(lr=1, lr_type="cos", epochs=10, warmup_epochs=1)
    assert [compute_learning_rate(step, 10, config) for step in (0, 50, 100)] == pytest.approx([0.1, 0.5, 0])
