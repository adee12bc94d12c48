import numpy as np
import pytest
import torch

from kinoray.data.chunk_spec import ChunkSpec
from kinoray.errors import UserError
from kinoray.inference.prediction.in_memory_video import decode_test_images
from kinoray.models.two_stream.config import TwoStreamConfig
from kinoray.models.two_stream.model import TwoStream
from kinoray.storage import StoragePath
from kinoray.video.files import VideoSource
from kinoray.video.frame_config import FrameConfig
from tests.support.media import encode_video, make_texture
from tests.support.models import count_parameters, create_random_clips
from tests.support.training import create_cpu_worker


def create_inputs(size=32):
    return create_random_clips(2, 3, size, size, 3), create_random_clips(2, 3, size, size, 20)


@pytest.fixture(scope="module")
def streams():
    """A spatial and a temporal stream in which no layer is zero, as in trained streams."""
    torch.manual_seed(0)
    spatial = TwoStream(TwoStreamConfig(num_classes=3, spatial="test_resnet", crop_size=32))
    temporal = TwoStream(TwoStreamConfig(num_classes=3, temporal="test_resnet", crop_size=32))
    for stream in (spatial, temporal):
        for name, parameter in stream.named_parameters():
            if "fc8" in name or not parameter.any():
                torch.nn.init.uniform_(parameter, -1, 1)
        stream.eval().requires_grad_(False)
    return spatial, temporal


@pytest.fixture(scope="module")
def fuse_streams(streams):
    def fuse(fusion, *fuse_at, input_spec=None, **options):
        config = TwoStreamConfig(
            num_classes=3,
            spatial="test_resnet",
            temporal="test_resnet",
            crop_size=32,
            dropout=0,
            fusion=fusion,
            fuse_at=fuse_at,
            **options,
        )
        return TwoStream.from_streams(config, *streams, input_spec).eval().requires_grad_(False)

    return fuse


@pytest.mark.parametrize(
    ("fusion", "fuse_at", "expected"),
    [
        ("average", [], 181_335_594),
        ("sum", ["relu5"], 97_236_421),
        ("max", ["relu5"], 97_236_421),
        ("concat", ["relu5"], 172_733_893),
        ("conv", ["relu5"], 97_761_221),
        ("conv", ["relu2"], 91_467_973),
        ("conv", ["relu3"], 93_041_605),
        ("conv", ["relu4"], 95_401_413),
        ("bilinear", ["relu5"], 13_137_248 + (512 * 512 + 1) * 101),  # the towers and the SVM
    ],
)
def test_parameter_count_matches_the_layer_sizes_of_the_paper(fusion, fuse_at, expected):
    config = TwoStreamConfig(
        num_classes=101, spatial="vggm", temporal="vggm", fusion=fusion, fuse_at=fuse_at, keep_temporal=False
    )
    with torch.device("meta"):
        assert count_parameters(TwoStream(config)) == expected


def test_relu5_shapes_of_vgg16_and_vggm_match_the_paper():
    with torch.device("meta"):
        config = TwoStreamConfig(num_classes=3, spatial="vgg16", temporal="vggm", fusion="conv", fuse_at=["relu5"])
        model = TwoStream(config)
        rgb, flow = create_inputs(224)
        assert model.extract_features("rgb", rgb[0]).shape[1:] == (512, 14, 14)
        assert model.extract_features("flow", flow[0]).shape[1:] == (512, 13, 13)


@pytest.mark.parametrize(
    ("spatial", "temporal", "fusion", "fuse_at", "message"),
    [
        ("resnet18", "resnet18", "conv", ["fc6"], "a ResNet has only fc8"),
        ("resnet18", "resnet50", "sum", ["relu5"], "512 and 2048 channels"),
        ("resnet18", "resnet18", "concat", ["relu1"], "cannot take a concatenation"),
        ("resnet50", "resnet50", "bilinear", ["relu5"], "the limit is"),
        ("vggm", "vggm", "conv", ["fc8", "relu5"], "in that order"),
        ("vgg19", "vggm", "conv", ["relu5"], "Did you mean vgg16"),
    ],
)
def test_invalid_architecture_is_rejected(spatial, temporal, fusion, fuse_at, message):
    with pytest.raises(UserError, match=message), torch.device("meta"):
        TwoStream(TwoStreamConfig(num_classes=2, spatial=spatial, temporal=temporal, fusion=fusion, fuse_at=fuse_at))


def test_inputs_may_be_positional_or_named(fuse_streams):
    rgb, flow = create_inputs()
    model = fuse_streams("conv", "relu5")
    assert torch.equal(model(flow=flow, rgb=rgb), model(rgb, flow))


@pytest.mark.parametrize("input_names", [["rgb"], ["flow", "rgb"], ["rgb", "flow", "flow"]], ids="-".join)
def test_invalid_input_error_describes_the_expected_inputs(fuse_streams, input_names):
    inputs = dict(zip(["rgb", "flow"], create_inputs(), strict=True))
    with pytest.raises(ValueError, match=r"expected uint8 rgb \(batch, time, height, width, 3\) and flow"):
        fuse_streams("average")(*(inputs[name] for name in input_names))


@pytest.mark.parametrize(("multi_label", "activation"), [(False, torch.nn.Softmax(1)), (True, torch.nn.Sigmoid())])
def test_average_fusion_averages_the_probabilities(streams, fuse_streams, multi_label, activation):
    spatial, temporal = streams
    rgb, flow = create_inputs()
    expected = (activation(spatial(rgb)) + activation(temporal(flow))) / 2
    torch.testing.assert_close(activation(fuse_streams("average", multi_label=multi_label)(rgb, flow)), expected)


def test_sum_fusion_at_fc8_adds_the_logits(streams, fuse_streams):
    spatial, temporal = streams
    rgb, flow = create_inputs()
    model = fuse_streams("sum", "fc8", keep_temporal=False)
    torch.testing.assert_close(model(rgb, flow), spatial(rgb) + temporal(flow))


@pytest.mark.parametrize("layer_name", ["relu3", "relu5"])
def test_concat_and_conv_fusion_are_initialized_to_the_same_function(fuse_streams, layer_name):
    inputs = create_inputs()
    torch.testing.assert_close(fuse_streams("concat", layer_name)(*inputs), fuse_streams("conv", layer_name)(*inputs))


def test_kept_temporal_head_is_averaged_with_the_fused_head(streams, fuse_streams):
    _, temporal = streams
    rgb, flow = create_inputs()
    fused_logits = fuse_streams("conv", "relu5", keep_temporal=False)(rgb, flow)
    logits = fuse_streams("conv", "relu5", keep_temporal=True)(rgb, flow)
    torch.testing.assert_close(logits, (fused_logits + temporal(flow)) / 2)


def test_second_fusion_at_fc8_adds_the_temporal_logits(streams, fuse_streams):
    _, temporal = streams
    rgb, flow = create_inputs()
    fused_logits = fuse_streams("conv", "relu5", keep_temporal=False)(rgb, flow)
    logits = fuse_streams("conv", "relu5", "fc8", keep_temporal=False)(rgb, flow)
    torch.testing.assert_close(logits, fused_logits + temporal(flow))


def test_2d_pooling_averages_the_logits_of_the_chunks(fuse_streams):
    rgb, flow = create_inputs(64)
    model = fuse_streams("conv", "relu5", over_time="2d-pool", keep_temporal=False)
    expected = sum(model(rgb[:, [chunk]], flow[:, [chunk]]) for chunk in range(3)) / 3
    torch.testing.assert_close(model(rgb, flow), expected)


def test_3d_pooling_takes_the_maximum_over_chunks(fuse_streams):
    rgb, flow = create_inputs(64)
    model = fuse_streams("conv", "relu5", over_time="3d-pool", keep_temporal=False)
    fused = 0.25 * model.extract_features("rgb", rgb[0]) + 0.75 * model.extract_features("flow", flow[0])
    expected = model.towers.rgb.fc8(fused.amax(0, keepdim=True).mean((2, 3), keepdim=True))
    torch.testing.assert_close(model(rgb, flow)[0], expected.flatten())


@pytest.mark.parametrize(("over_time", "is_order_invariant"), [("3d-pool", True), ("3d-conv", False)])
def test_chunk_order_matters_only_with_3d_convolution(fuse_streams, over_time, is_order_invariant):
    rgb, flow = create_inputs(64)
    model = fuse_streams("conv", "relu5", over_time=over_time, keep_temporal=False)
    assert torch.allclose(model(rgb[:, [1, 0, 2]], flow[:, [1, 0, 2]]), model(rgb, flow)) == is_order_invariant


def test_frozen_towers_save_no_activations(fuse_streams):
    model = fuse_streams("conv", "relu5", over_time="3d-conv").requires_grad_(True)
    model.freeze_below_fusion()
    saved_widths = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved_widths.append(tensor.shape[-1]), lambda _: None):
        model(*create_inputs(64))
    assert saved_widths
    assert max(saved_widths) <= 3  # the 2×2 feature maps of the last stage, and the 3×3×3 kernel


class TestPredictLogits:
    @pytest.fixture(scope="class", params=[1, 4, 40], ids=lambda frame_count: f"{frame_count}-frames")
    @staticmethod
    def video_and_spec(request, tmp_path_factory):
        """A video, and the input spec of the paper's protocol: 10 clips and their flips."""
        spec = ChunkSpec(strides=(1, 4), crop_size=32, short_side=40, test_clips=10)
        frames = [np.roll(make_texture(40, 64), index**2, 1) for index in range(request.param)]
        path = encode_video(tmp_path_factory.mktemp("video") / "a.mp4", frames)
        return decode_test_images("a", VideoSource(StoragePath.parse(path)), spec, FrameConfig(flow="dis")), spec

    def test_logits_are_the_mean_over_clips_and_flips(self, fuse_streams, video_and_spec):
        video, spec = video_and_spec
        model = fuse_streams("conv", "relu4", over_time="3d-conv", input_spec=spec)
        rgb, flow = map(torch.from_numpy, spec.render_test_views(video).values())
        assert rgb.shape[:4] == (10, 5, 40, 64)
        flipped_flow = flow.flip(3)
        flipped_flow[..., ::2] = 255 - flipped_flow[..., ::2]
        expected = torch.cat([model(rgb, flow), model(rgb.flip(3), flipped_flow)]).mean(0)
        (logits,) = model.predict_logits([video], create_cpu_worker())
        np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=1e-4)

    def test_towers_run_once_per_distinct_chunk_and_flip(self, fuse_streams, video_and_spec):
        video, spec = video_and_spec
        model = fuse_streams("conv", "relu4", over_time="3d-conv", input_spec=spec)
        batch_sizes = []
        model.towers.rgb.relu1.register_forward_hook(lambda _, inputs, output: batch_sizes.append(len(output)))
        list(model.predict_logits([video], create_cpu_worker()))
        distinct_chunk_count = len(np.unique(spec.get_test_centers(video.get_length("rgb"))))
        assert sum(batch_sizes) == 2 * distinct_chunk_count < 100
