import json
import shutil

import pytest
import safetensors.torch
import timm
import torch

from kinoray import load_model
from kinoray.data.input_spec import TestProtocol
from kinoray.errors import UserError
from kinoray.loading import open_model
from kinoray.models.layers import get_batch_norms
from kinoray.models.serialization import write_model
from kinoray.models.tsm.config import TSMConfig
from kinoray.models.tsm.layers import NonLocalBlock, TemporalShift
from kinoray.models.tsm.model import TSM
from kinoray.storage import StoragePath
from tests.support.models import count_parameters, create_two_stream_model, generate_pairwise_cases
from tests.support.training import create_job, make_tsm_config, read_weights, run_two_steps, train_locally

OPTIONS = {
    "arch": ["resnet18", "resnet50", "resnext50_32x4d", "mobilenetv2_100", "regnetx_002"],
    "modality": ["RGB", "Flow", "RGBDiff"],
    "num_segments": [1, 2, 3],
    "sampling": ["sparse", "dense"],
    "shift": [True, False],
    "shift_div": [4, 8],
    "shift_place": ["blockres", "block"],
    "online": [False, True],
    "non_local": [False, True],
    "temporal_pool": [False, True],
    "batch_norm": ["train", "partial", "frozen"],
    "dropout": [0, 0.5],
    "optimizer": ["sgd", "adamw"],
    "accumulate": [1, 2],
    "flip": [False, True],
    "balanced": [False, True],
    "label_smoothing": [0, 0.1],
}
CLIPS = torch.randint(256, (2, 4, 48, 48, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def is_valid_case(case):
    reads_later_frames = case["non_local"] or case["temporal_pool"]
    if case["online"] and (reads_later_frames or not case["shift"]):
        return False
    if case["arch"].startswith("res"):
        return True
    supports_shift = case["arch"] == "mobilenetv2_100" and case["shift_place"] == "blockres"
    return not reads_later_frames and (supports_shift or not case["shift"])


def create_model(**options):
    """Return a model in which no layer is zero, so that every layer affects the logits as in a trained model."""
    torch.manual_seed(0)
    model = TSM(TSMConfig(**{"arch": "resnet18", "num_classes": 3, "num_segments": 4} | options))
    for name, parameter in model.named_parameters():
        if name == "head.weight" or not parameter.any():
            torch.nn.init.uniform_(parameter, -0.5, 0.5)
    return model.eval().requires_grad_(False)


@pytest.fixture(scope="module")
def weights_directory(tmp_path_factory):
    """A weights file for each backbone, as timm would save it."""
    directory = tmp_path_factory.mktemp("weights")
    for arch in OPTIONS["arch"]:
        torch.manual_seed(0)
        backbone = timm.create_model(arch, num_classes=5)
        for norm in get_batch_norms(backbone).values():
            norm.momentum = None
            torch.nn.init.constant_(norm.weight, 0.5)
        backbone(torch.randn(4, 3, 48, 48))
        safetensors.torch.save_file(backbone.state_dict(), directory / f"{arch}.safetensors")
    yield directory
    shutil.rmtree(directory)


class TestOptionCombinations:
    @pytest.fixture(
        scope="class",
        params=generate_pairwise_cases(OPTIONS, is_valid_case),
        ids=lambda case: "-".join(map(str, case.values())),
    )
    @staticmethod
    def training_result(request, dataset, weights_directory, tmp_path_factory):
        """The job after two steps, its last inputs, and the names of the parameters that received no gradient."""
        directory = tmp_path_factory.mktemp("run")
        weights = str(weights_directory / f"{request.param['arch']}.safetensors")
        job = create_job(
            make_tsm_config(dataset, directory, weights=weights, batch_size=2, crop_size=40, **request.param)
        )
        yield job, *run_two_steps(job)
        shutil.rmtree(directory)

    def test_trainable_parameters_receive_gradients(self, training_result):
        _, _, names_without_gradient = training_result
        # In exact arithmetic a softmax or a BatchNorm cancels these biases, so their gradient may be zero.
        for name in names_without_gradient:
            assert "non_local" in name and name.endswith("bias") and "norm" not in name

    @torch.no_grad()
    def test_saved_model_gives_the_same_logits(self, training_result):
        job, inputs, _ = training_result
        write_model(job.directory, job.model)
        logits = load_model(job.directory.uri)(inputs["clips"])
        assert logits.shape == (2, 4)
        assert torch.equal(logits, job.model.eval()(**inputs))


@pytest.mark.parametrize(("non_local", "expected"), [(False, 24_327_632), (True, 31_686_096)])
def test_parameter_count_matches_the_published_model(non_local, expected):
    with torch.device("meta"):
        assert count_parameters(TSM(TSMConfig(arch="resnet50", num_classes=400, non_local=non_local))) == expected


@pytest.mark.parametrize(
    ("arch", "shift_count", "non_local_count"),
    [("resnet18", 8, 2), ("resnet50", 16, 5), ("resnet101", 18, 5), ("mobilenetv2_100", 10, 0)],
)
def test_temporal_layer_counts_match_the_published_models(arch, shift_count, non_local_count):
    with torch.device("meta"):
        model = TSM(TSMConfig(arch=arch, num_classes=2, non_local=non_local_count > 0))
    layer_types = [type(layer) for layer in model.modules()]
    assert (layer_types.count(TemporalShift), layer_types.count(NonLocalBlock)) == (shift_count, non_local_count)


@pytest.mark.parametrize("arch", ["resnet18", "resnet50", "resnet101", "mobilenetv2_100"])
def test_temporal_layers_preserve_the_state_dict_keys_of_timm(arch):
    with torch.device("meta"):
        model = TSM(TSMConfig(arch=arch, num_classes=2, non_local=arch.startswith("resnet")))
        assert timm.create_model(arch, num_classes=0).state_dict().keys() <= model.backbone.state_dict().keys()


@pytest.mark.parametrize("shift", [True, False])
def test_frame_order_matters_only_with_the_shift(shift):
    model = create_model(shift=shift)
    assert torch.allclose(model(CLIPS), model(CLIPS.flip(1)), atol=1e-4) != shift


def test_clips_in_a_batch_are_independent():
    model = create_model(non_local=True, temporal_pool=True)
    torch.testing.assert_close(model(CLIPS)[1:], model(CLIPS[1:]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"shift_place": "block"}, {"arch": "mobilenetv2_100"}])
def test_mean_of_step_logits_equals_the_clip_logits(options):
    model = create_model(online=True, **options)
    state = None
    frame_logits = []
    for frames in CLIPS.unbind(1):
        model.step(frames.flip(0), state)  # a step of another stream must have no effect
        logits, state = model.step(frames, state)
        frame_logits.append(logits)
    torch.testing.assert_close(torch.stack(frame_logits).mean(0), model(CLIPS), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"shift_place": "block"}, {"arch": "mobilenetv2_100"}])
def test_step_depends_on_the_state(options):
    model = create_model(online=True, **options)
    initial_logits, state = model.step(CLIPS[:, 0])
    logits, _ = model.step(CLIPS[:, 0], state)
    assert not torch.equal(logits, initial_logits)


def test_step_requires_an_online_model():
    with pytest.raises(ValueError, match="trained with --online"):
        create_model(arch="test_resnet").step(CLIPS[:, 0])


def test_rgb_differences_are_not_normalized():
    model = create_model(modality="RGBDiff", num_segments=1)
    backbone_inputs = []
    model.backbone.register_forward_pre_hook(lambda _, inputs: backbone_inputs.append(inputs[0]))
    gray_levels = torch.tensor([0, 51, 51, 255, 204, 204], dtype=torch.uint8).repeat_interleave(3)
    model(gray_levels.expand(1, 1, 32, 32, 18))
    expected = torch.tensor([0.2, 0, 0.8, -0.2, 0]).repeat_interleave(3)
    torch.testing.assert_close(backbone_inputs[0][0, :, 0, 0], expected)


def test_invalid_input_error_describes_the_expected_input():
    with pytest.raises(ValueError, match=r"expected uint8 clips \(batch, 4, height, width, 3\), not torch.float32"):
        create_model(arch="test_resnet")(CLIPS.float())


def test_full_resolution_is_rejected_for_a_fixed_size_backbone():
    with torch.device("meta"):
        model = TSM(TSMConfig(arch="vit_tiny_patch16_224", num_classes=2, shift=False))
    with pytest.raises(UserError, match="accepts only one size"):
        model.set_test_protocol(TestProtocol(full_res=True))


@pytest.fixture(scope="module")
def flow_backbone_and_file_weights(dataset, weights_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("flow")
    file_weights = safetensors.torch.load_file(weights_directory / "resnet18.safetensors")
    torch.save(file_weights, directory / "a.pth")
    config = make_tsm_config(dataset, directory, arch="resnet18", modality="Flow", weights=str(directory / "a.pth"))
    yield create_job(config).model.backbone, file_weights
    shutil.rmtree(directory)


def test_backbone_weights_are_loaded_from_a_file(flow_backbone_and_file_weights):
    backbone, file_weights = flow_backbone_and_file_weights
    assert torch.equal(backbone.layer4[1].conv2.weight, file_weights["layer4.1.conv2.weight"])


def test_first_convolution_for_flow_repeats_the_mean_rgb_kernel(flow_backbone_and_file_weights):
    backbone, file_weights = flow_backbone_and_file_weights
    assert torch.equal(backbone.conv1.weight, file_weights["conv1.weight"].mean(1, keepdim=True).repeat(1, 10, 1, 1))


def test_weights_of_another_architecture_are_rejected(dataset, weights_directory, tmp_path):
    weights = str(weights_directory / "resnet18.safetensors")
    with pytest.raises(UserError, match="does not match the model architecture"):
        create_job(make_tsm_config(dataset, tmp_path, arch="resnet34", weights=weights))


def test_fine_tuning_on_other_classes_reinitializes_only_the_head(dataset, trained_model_directory, tmp_path):
    source_directory = shutil.copytree(trained_model_directory, tmp_path / "model")
    stored_config = json.loads((source_directory / "config.json").read_text())
    (source_directory / "config.json").write_text(json.dumps(stored_config | {"classes": list("abcd")}))
    model = create_job(make_tsm_config(dataset, tmp_path / "run", tune_from=str(source_directory))).model
    source = open_model(trained_model_directory)
    torch.testing.assert_close(model.backbone.state_dict(), source.backbone.state_dict())
    assert model.head.weight.abs().max() < 0.01 < source.head.weight.abs().max()


def test_fine_tuning_on_the_same_classes_keeps_the_head(dataset, trained_model_directory, tmp_path):
    model = create_job(make_tsm_config(dataset, tmp_path, tune_from=trained_model_directory)).model
    assert torch.equal(model.head.weight, open_model(trained_model_directory).head.weight)


def test_fine_tuning_a_model_of_another_family_is_rejected(dataset, tmp_path):
    write_model(StoragePath.parse(tmp_path / "model"), create_two_stream_model())
    with pytest.raises(UserError, match=r"takes a TSM model, but .* is a fusion model"):
        create_job(make_tsm_config(dataset, tmp_path / "run", tune_from=str(tmp_path / "model")))


@pytest.fixture(scope="module")
def is_unchanged_with_one_frozen_stage(dataset, trained_model_directory, tmp_path_factory):
    """For each state-dict key, whether one epoch with --frozen-stages 1 left its tensor unchanged."""
    directory = tmp_path_factory.mktemp("frozen")
    train_locally(make_tsm_config(dataset, directory, tune_from=trained_model_directory, frozen_stages=1, epochs=1))
    before = read_weights(trained_model_directory, "")
    after = read_weights(directory)
    return {key: torch.equal(before[key], after[key]) for key in before}


def test_only_frozen_stages_keep_their_weights(is_unchanged_with_one_frozen_stage):
    for key, is_unchanged in is_unchanged_with_one_frozen_stage.items():
        if key.endswith(("conv1.weight", "bn1.bias")):
            assert is_unchanged == (key.split(".")[1] in ("conv1", "bn1", "layer1")), key


def test_frozen_stages_update_their_batch_norm_statistics(is_unchanged_with_one_frozen_stage):
    results = {value for key, value in is_unchanged_with_one_frozen_stage.items() if key.endswith("running_mean")}
    assert results == {False}


def test_non_local_blocks_in_a_frozen_stage_are_trainable(dataset, trained_model_directory, tmp_path):
    config = make_tsm_config(
        dataset, tmp_path, tune_from=trained_model_directory, frozen_stages=2, non_local=True, crop_size=48
    )
    parameters = dict(create_job(config).model.backbone.layer2.named_parameters())
    trainable_names = {name for name, parameter in parameters.items() if parameter.requires_grad}
    assert trainable_names
    assert trainable_names == {name for name in parameters if name.startswith("non_local")}
