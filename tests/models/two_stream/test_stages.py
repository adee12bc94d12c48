"""Building the training stages of a two-stream model, without Ray Train."""

import shutil

import pytest
import torch

from kinoray import load_model
from kinoray.errors import UserError
from kinoray.models.serialization import write_model
from kinoray.models.two_stream import towers
from kinoray.models.two_stream.config import STREAM_NAMES, TOWER_LAYERS
from tests.support.datasets import preprocess
from tests.support.models import create_random_clips, generate_pairwise_cases, make_fusion_config
from tests.support.training import create_job, load_batch, run_two_steps

OPTIONS = {
    "archs": [("vgg16", "vgg16"), ("vggm", "vggm"), ("vgg16", "vggm"), ("test_resnet", "test_resnet")],
    "fusion": ["conv", "sum", "max", "concat", "bilinear", "average"],
    "fuse_at": [*((name,) for name in TOWER_LAYERS if name != "pool5"), ("relu5", "fc8"), ("relu3", "relu5")],
    "over_time": ["2d-pool", "3d-pool", "3d-conv"],
    "keep_temporal": [True, False],
    "fusion_init": ["identity", "random"],
    "train_towers": [False, True],
}
ARCHS = ["vgg16", "vggm", "test_resnet"]
CROP_SIZE = 80  # VGG-M needs at least 75


def is_valid_case(case):
    method = case["fusion"]
    if method == "average":
        return case["over_time"] != "3d-conv" and case["fuse_at"] == ("relu5",)
    first_layer = case["fuse_at"][0]
    is_resnet = "test_resnet" in case["archs"]
    has_equal_channels = len(set(case["archs"])) == 1 or first_layer in ("relu4", "relu5", "fc6", "fc8")
    conflicts = [
        case["over_time"] == "3d-conv" and (method != "conv" or first_layer.startswith("fc")),
        method == "bilinear" and (first_layer.startswith("fc") or len(case["fuse_at"]) > 1),
        method == "concat" and (first_layer == "fc8" or (is_resnet and first_layer == "relu1")),
        is_resnet and first_layer in ("fc6", "fc7"),
        method in ("sum", "max") and not has_equal_channels,
    ]
    return not any(conflicts)


@pytest.fixture(scope="module")
def trained_streams(dataset, tmp_path_factory):
    """By stream name and architecture: the directory of a stream after two steps, and its parameters without gradient.

    The VGGs are narrowed, because their fully connected layers and first stages would take most of the time.
    """
    root = tmp_path_factory.mktemp("streams")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(towers.FC_WIDTHS, "vgg16", (64, 64))
        patch.setitem(towers.FC_WIDTHS, "vggm", (64, 32))
        patch.setattr(towers, "VGG16_STAGES", ((2, 8), (2, 8), (3, 8), (1, 512), (1, 512)))
        streams = {}
        for stream_name in STREAM_NAMES:
            for arch in ARCHS:
                directory = root / f"{stream_name} {arch}"
                job = create_job(
                    make_fusion_config(dataset, directory, only=stream_name, arch=arch, crop_size=CROP_SIZE)
                )
                _, names_without_gradient = run_two_steps(job)
                write_model(job.directory, job.model)
                streams[stream_name, arch] = (str(directory), names_without_gradient)
        yield streams
    shutil.rmtree(root)


@pytest.fixture(scope="module")
def create_fusion_job(dataset, trained_streams, tmp_path_factory):
    def create(archs=("test_resnet", "test_resnet"), **options):
        for stream_name, arch in zip(STREAM_NAMES, archs, strict=True):
            directory, _ = trained_streams[stream_name, arch]
            options.setdefault(stream_name, directory)
        out = tmp_path_factory.mktemp("fusion")
        return create_job(make_fusion_config(dataset, out, crop_size=CROP_SIZE, batch_size=2, num_chunks=2, **options))

    return create


@pytest.mark.parametrize("stream_name", STREAM_NAMES)
@pytest.mark.parametrize("arch", ARCHS)
def test_all_parameters_of_a_stream_receive_gradients(trained_streams, stream_name, arch):
    _, names_without_gradient = trained_streams[stream_name, arch]
    assert not names_without_gradient


class TestOptionCombinations:
    @pytest.fixture(
        scope="class", params=generate_pairwise_cases(OPTIONS, is_valid_case), ids=lambda case: str(list(case.values()))
    )
    @staticmethod
    def training_result(request, create_fusion_job):
        """The fusion job after two steps, and the names of its trainable parameters that received no gradient."""
        job = create_fusion_job(**request.param)
        names_without_gradient = set()
        if job.config.epochs:
            _, names_without_gradient = run_two_steps(job)
        yield job, names_without_gradient
        shutil.rmtree(job.directory.uri)

    def test_first_layer_is_trainable_only_with_train_towers(self, training_result, request):
        job, _ = training_result
        options = request.node.callspec.params["training_result"]
        assert next(job.model.parameters()).requires_grad == options.get("train_towers", False)

    def test_trainable_parameters_receive_gradients(self, training_result):
        _, names_without_gradient = training_result
        assert not names_without_gradient

    @torch.no_grad()
    def test_saved_model_gives_the_same_logits_on_whole_frames(self, training_result):
        job, _ = training_result
        write_model(job.directory, job.model)
        inputs = [create_random_clips(1, 2, 91, 120, channels) for channels in (3, 20)]
        logits = load_model(job.directory.uri)(*inputs)
        assert logits.shape == (1, 4)
        assert torch.equal(logits, job.model.eval()(*inputs))


def test_bilinear_fusion_trains_with_the_squared_hinge_loss(create_fusion_job):
    task = create_fusion_job(fusion="bilinear").task
    losses = task.compute_loss(torch.tensor([[0.5, -2, 1, -1]]), torch.tensor([[1.0, 0, 0, 0]]))["loss"]
    assert losses.tolist() == [0.5**2 + 2**2]


def test_stream_of_the_wrong_kind_is_rejected(create_fusion_job, trained_streams):
    temporal_directory, _ = trained_streams["temporal", "test_resnet"]
    with pytest.raises(UserError, match="is not a spatial stream"):
        create_fusion_job(spatial=temporal_directory)


def test_flip_pairs_enable_flips_in_training(dataset, tmp_path):
    unflipped_inputs, _ = load_batch(create_job(make_fusion_config(dataset, tmp_path, batch_size=16)), step=0)
    job = create_job(make_fusion_config(dataset, tmp_path, batch_size=16, flip_pairs=("left", "right")))
    inputs, _ = load_batch(job, step=0)
    clip_pairs = zip(inputs["rgb"], unflipped_inputs["rgb"], strict=True)
    assert any(torch.equal(clip, unflipped_clip.flip(2)) for clip, unflipped_clip in clip_pairs)


@pytest.mark.parametrize(("flip_pairs", "expected"), [((), True), (("left", "right"), False)])
def test_flip_pairs_disable_test_flips(dataset, tmp_path, flip_pairs, expected):
    job = create_job(make_fusion_config(dataset, tmp_path, flip=True, flip_pairs=flip_pairs))
    assert job.model.get_input_spec().test_flips == expected


def test_dataset_without_flow_is_rejected_before_any_stage(ray_cluster, video_directory, run_user_error, tmp_path):
    rgb_dataset = preprocess(video_directory / "val", tmp_path / "rgb")
    arguments = ["--data", rgb_dataset.directory.uri, "--weights", "none", "--out", tmp_path / "run"]
    assert f"--out {rgb_dataset.directory} --flow dis" in run_user_error("train fusion", *arguments)
    assert not (tmp_path / "run").exists()


def test_invalid_fusion_is_rejected_before_any_stage(dataset, run_user_error, tmp_path):
    arguments = ["--data", dataset.directory.uri, "--weights", "none", "--out", tmp_path / "run"]
    stderr = run_user_error("train fusion", *arguments, "--fusion", "max", "--over-time", "3d-conv")
    assert "needs --fusion conv" in stderr
    assert not (tmp_path / "run").exists()


def test_dry_run_rejects_imagenet_weights_for_vggm(run_user_error):
    assert "no ImageNet weights for vggm" in run_user_error("train fusion", "--dry-run", "--temporal-arch", "vggm")
