import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from kinoray.data.window_spec import get_window_indices, iterate_windows
from kinoray.models.layers import get_batch_norms
from kinoray.models.tased.config import TASEDConfig
from kinoray.models.tased.model import TASED
from tests.support.models import create_random_clips


def create_model(window_length, upsampling):
    """Return a model in which every layer affects the output, as in a trained model."""
    torch.manual_seed(0)
    model = TASED(TASEDConfig(num_frames=window_length, height=32, width=64, upsampling=upsampling))
    for norm in get_batch_norms(model).values():
        norm.momentum = 1
        torch.nn.init.uniform_(norm.bias, 0, 1)
    torch.nn.init.zeros_(model.head.bias)
    with torch.no_grad():
        model(create_random_clips(6, window_length, 32, 64, 3))
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("window_length", "frame_count", "upsampling"),
    [(32, 40, "unpool"), (48, 5, "tri"), (16, 34, "unpool"), (4, 9, "trp")],
)
def test_sliding_window_matches_independent_windows(window_length, frame_count, upsampling):
    model = create_model(window_length, upsampling)
    video = create_random_clips(frame_count, 32, 64, 3)
    frame_indices = [*range(4), *range(frame_count - 5, frame_count)]
    clips = [video[None, get_window_indices(index, frame_count, window_length)] for index in frame_indices]
    expected = torch.cat([model(clip) for clip in clips])
    assert expected.std(0).mean() > 1e-3

    predictor = model.optimize_for_inference().create_window_predictor()
    windows = list(iterate_windows(map(predictor.prepare_frame, video), window_length))
    maps = torch.stack([predictor.predict_window(windows[index]) for index in frame_indices])
    error = (maps - expected).abs()
    assert error.median() < 1e-5
    assert error.mean() < (2e-3 if upsampling == "unpool" else 1e-5)  # rounding can change a pooling index


def count_giga_multiply_adds(function, *arguments):
    with FlopCounterMode(display=False) as counter:
        function(*arguments)
    return counter.get_total_flops() / 2e9


class TestCache:
    @pytest.fixture(scope="class")
    @staticmethod
    def measurements():
        """The cost of the released model with and without the cache, and a weak reference to the first frame."""
        with pytest.MonkeyPatch.context() as patch, torch.device("meta"):
            patch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # autocast rejects the meta device
            model = TASED(TASEDConfig()).eval().requires_grad_(False)
            predictor = model.create_window_predictor()
            pixels = torch.empty(224, 384, 3, dtype=torch.uint8)
            frames = [predictor.prepare_frame(pixels) for _ in range(37)]
            for start in range(5):
                predictor.predict_window(frames[start : start + 32])
            return SimpleNamespace(
                cached_cost=count_giga_multiply_adds(predictor.predict_window, frames[5:]),
                uncached_cost=count_giga_multiply_adds(model, pixels.expand(1, 32, -1, -1, -1)),
                first_frame=weakref.ref(frames[0]),
                predictor=predictor,  # kept alive, so that only eviction can free the first frame
            )

    def test_cache_reduces_the_cost_of_a_window(self, measurements):
        assert measurements.uncached_cost == pytest.approx(78.5, abs=0.5)
        assert measurements.cached_cost < 45

    def test_old_frames_are_evicted(self, measurements):
        assert measurements.first_frame() is None
