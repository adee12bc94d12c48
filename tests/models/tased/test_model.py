import itertools
import shutil

import pytest
import torch

from kinoray import load_model
from kinoray.device import get_fastest_precision
from kinoray.errors import UserError
from kinoray.models.serialization import write_model
from kinoray.models.tased.config import TASEDConfig
from kinoray.models.tased.model import TASED
from kinoray.storage import StoragePath
from tests.support.models import count_parameters, create_random_clips
from tests.support.training import create_job, make_saliency_config, run_two_steps

UPSAMPLINGS = ["unpool", "tri", "trp"]
DECODERS = ["released", "late", "early-two-step", "late-two-step"]
# Every upsampling with every decoder, and every window length at least once.
VARIANTS = [
    {"num_frames": num_frames, "upsampling": upsampling, "decoder": decoder}
    for num_frames, (upsampling, decoder) in zip(
        itertools.cycle([4, 8, 16, 32, 48, 24, 40]), itertools.product(UPSAMPLINGS, DECODERS)
    )
]


class TestVariants:
    @pytest.fixture(scope="class", params=VARIANTS, ids=lambda variant: "-".join(map(str, variant.values())))
    @staticmethod
    def training_result(request, gaze_dataset, tmp_path_factory):
        """The job after two steps, its last inputs, and the names of the parameters that received no gradient."""
        directory = tmp_path_factory.mktemp("run")
        job = create_job(make_saliency_config(gaze_dataset, directory, **request.param))
        yield job, *run_two_steps(job)
        shutil.rmtree(directory)

    def test_all_parameters_receive_gradients(self, training_result):
        _, _, names_without_gradient = training_result
        assert not names_without_gradient

    @torch.no_grad()
    def test_saved_model_gives_the_same_maps(self, training_result):
        job, inputs, _ = training_result
        write_model(job.directory, job.model)
        maps = load_model(job.directory.uri)(inputs["clips"])
        assert maps.shape == (2, 32, 64)
        assert torch.equal(maps, job.model.eval()(**inputs))


@pytest.mark.skipif(get_fastest_precision(torch.device("cpu")) != "bf16", reason="this CPU has no bfloat16")
@pytest.mark.parametrize("num_frames", [4, 8, 16])
def test_bfloat16_gradients_are_bounded(num_frames):
    model = TASED(TASEDConfig(num_frames=num_frames, height=64, width=128))
    for _ in range(3):  # later passes reuse memory, which exposes a kernel that reads uninitialized values
        with torch.autocast("cpu", torch.bfloat16):
            maps = model(create_random_clips(4, num_frames, 64, 128, 3))
        maps.square().mean().backward()
    assert all(parameter.grad.abs().max() < 100 for parameter in model.parameters())


def test_parameter_count_matches_the_released_model():
    with torch.device("meta"):
        assert count_parameters(TASED(TASEDConfig())) == 21_260_693


@pytest.mark.parametrize(
    ("options", "message"), [({"num_frames": 12}, "one of 4, 8"), ({"height": 100}, "multiples of 32")]
)
def test_unsupported_input_size_is_rejected(options, message):
    with pytest.raises(UserError, match=message):
        TASEDConfig(**options)


def test_dry_run_rejects_an_unsupported_input_size(run_user_error):
    assert "multiples of 32" in run_user_error("train saliency", "--width", 100, "--dry-run")


def test_fine_tuning_another_architecture_suggests_its_options(gaze_dataset, tmp_path):
    source = TASED(TASEDConfig(num_frames=4, height=32, width=64, decoder="late"))
    write_model(StoragePath.parse(tmp_path / "model"), source)
    with pytest.raises(UserError, match="Add: --num-frames 4 --upsampling unpool --decoder late"):
        create_job(make_saliency_config(gaze_dataset, tmp_path / "run", tune_from=str(tmp_path / "model")))


def test_fine_tuning_a_classifier_is_rejected(gaze_dataset, trained_model_directory, tmp_path):
    with pytest.raises(UserError, match="takes a TASED-Net saliency model"):
        create_job(make_saliency_config(gaze_dataset, tmp_path, tune_from=trained_model_directory))
