"""The defaults that a new model family inherits."""

import torch
from torch import nn

from kinoray.config.train import ClassifierTrainConfig
from kinoray.data.clip_spec import ClipSpec
from kinoray.data.window_spec import WindowSpec
from kinoray.models.base import Classifier, SaliencyModel
from kinoray.models.parameter_groups import LearningRateOverride


class MinimalClassifier(Classifier):
    def __init__(self):
        super().__init__(None, ClipSpec())
        self.encoder = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
        self.head = nn.Linear(8, 2)

    @classmethod
    def from_train_config(cls, config, dataset, open_model):
        return cls()

    def get_head_layers(self):
        return [self.head]


class FrameDifference(SaliencyModel):
    @classmethod
    def from_train_config(cls, config, dataset, open_model):
        return cls(None, WindowSpec(2, 4, 6))

    def forward(self, clips):
        return (clips[:, -1].float() - clips[:, 0].float()).mean(-1)


def test_frozen_encoder_is_deterministic_in_training_mode():
    model = MinimalClassifier()
    model.freeze(model.encoder)
    features = torch.randn(16, 8)
    expected = model.eval().encoder(features)
    assert torch.equal(model.train().encoder(features), expected)


def test_modules_that_are_not_frozen_enter_training_mode():
    model = MinimalClassifier()
    model.freeze(model.encoder)
    assert model.eval().train().head.training


def test_frozen_parameters_are_in_no_parameter_group():
    model = MinimalClassifier()
    model.freeze(model.encoder)
    groups = model.get_parameter_groups(ClassifierTrainConfig())
    assert {parameter for group in groups for parameter in group.parameters} == set(model.head.parameters())


def test_biases_have_the_base_learning_rate_by_default():
    groups = MinimalClassifier().get_parameter_groups(ClassifierTrainConfig())
    assert {group.lr_override for group in groups} == {LearningRateOverride(scale=1, constant=0)}


def test_default_window_predictor_runs_the_model_on_the_window():
    predictor = FrameDifference.from_train_config(None, None, None).create_window_predictor()
    window = [predictor.prepare_frame(torch.full((4, 6, 3), value, dtype=torch.uint8)) for value in (10, 17)]
    assert torch.equal(predictor.predict_window(window), torch.full((4, 6), 7.0))
