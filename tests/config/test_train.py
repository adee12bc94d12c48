import math

import pytest

from kinoray.config.train import ClassifierTrainConfig, SaliencyTrainConfig, TrainConfig
from kinoray.errors import UserError


def test_gradient_norm_may_be_infinite():
    config = TrainConfig(clip_gradient=math.inf)
    config.validate()
    assert config.get_hyperparameters()["clip_gradient"] == math.inf


@pytest.mark.parametrize("learning_rate", [math.inf, math.nan, -1])
def test_learning_rate_must_be_finite_and_non_negative(learning_rate):
    with pytest.raises(UserError, match="--lr must be"):
        TrainConfig(lr=learning_rate).validate()


@pytest.mark.parametrize(
    ("config_class", "name", "value"),
    [
        (ClassifierTrainConfig, "best_metric", "loss"),
        (SaliencyTrainConfig, "best_metric", "cc"),
        (SaliencyTrainConfig, "fold", 2),
    ],
)
def test_added_option_enters_the_digest_only_if_it_is_changed(config_class, name, value):
    assert name not in config_class().get_hyperparameters()
    assert config_class(**{name: value}).get_hyperparameters()[name] == value
