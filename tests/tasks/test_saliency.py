import pytest
import torch

from kinoray.tasks.saliency import compute_kl_divergence
from tests.support.training import create_cpu_worker, create_job, make_saliency_config

PREDICTIONS = torch.rand(2, 4, 6, generator=torch.Generator().manual_seed(0))
TARGETS = torch.rand(2, 4, 6, generator=torch.Generator().manual_seed(1)).round()


def test_kl_divergence_matches_its_formula():
    target = TARGETS[0] / TARGETS[0].sum()
    prediction = PREDICTIONS[0] / PREDICTIONS[0].sum()
    expected = (target * (target / prediction).log())[target > 0].sum()
    torch.testing.assert_close(compute_kl_divergence(PREDICTIONS, TARGETS)[0], expected)


def test_kl_divergence_normalizes_each_clip_separately():
    scaled_predictions = PREDICTIONS * torch.tensor([1, 0.01])[:, None, None]
    expected = compute_kl_divergence(PREDICTIONS, TARGETS)
    torch.testing.assert_close(compute_kl_divergence(scaled_predictions, 255 * TARGETS), expected)


@pytest.mark.parametrize(("best_metric", "expected"), [("auto", "constant"), ("kld", "constant"), ("cc", "corner")])
def test_best_metric_ranks_the_validations(gaze_dataset, tmp_path, best_metric, expected):
    """A peak in the wrong place has a higher loss than a constant map, for which CC is undefined."""
    task = create_job(make_saliency_config(gaze_dataset, tmp_path, val_clips=2, best_metric=best_metric)).task
    maps = {"constant": torch.ones(32, 64), "corner": torch.zeros(32, 64)}
    maps["corner"][0, 0] = 1

    def compute_sort_key(name):
        return task.validate(
            lambda clips: maps[name].repeat(len(clips), 1, 1), create_cpu_worker(), heartbeat=lambda: None
        ).sort_key

    assert max(maps, key=compute_sort_key) == expected
