import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kinoray.data.chunk_spec import ChunkSpec
from kinoray.data.input_spec import View
from kinoray.data.sampling import sample_strided
from kinoray.data.transforms import CropBox, sample_jittered_crop
from kinoray.inference.prediction.in_memory_video import decode_test_images
from kinoray.storage import StoragePath
from kinoray.video.files import VideoSource
from kinoray.video.frame_config import FrameConfig
from tests.support.media import encode_video, get_frame_indices, make_indexed_frames, make_texture

# A still image that moves once, 3 pixels to the right and 2 down, between frames 11 and 12.
STEP_FRAMES = [np.roll(make_texture(64, 96), (2, 3) if index > 11 else 0, (0, 1)) for index in range(24)]


def create_video(directory, frames):
    """Encode `frames`, and return a reader of the frames and flow fields that any chunk can use."""
    source = VideoSource(StoragePath.parse(encode_video(directory / "a.mp4", frames)))
    return decode_test_images("a", source, ChunkSpec(num_chunks=64, sampling="sparse"), FrameConfig(flow="dis"))


def render_train_view(spec, video, view):
    arrays = {name: np.empty((1, *shape), np.uint8) for name, shape in spec.input_shapes.items()}
    spec.render_views(video, [view], arrays)
    return {name: array[0] for name, array in arrays.items()}


@given(st.integers(1, 300), st.integers(1, 8), st.integers(1, 20), st.floats(0, 1, exclude_max=True))
def test_strided_chunks_fit_any_video(frame_count, chunk_count, stride, phase):
    (centers,) = sample_strided(np.array([phase]), frame_count, chunk_count, stride)
    assert len(centers) == chunk_count
    assert 0 <= centers[0] <= centers[-1] < frame_count
    if stride * (chunk_count - 1) < frame_count:
        assert (np.diff(centers) == stride).all()
    else:
        assert (centers[0], centers[-1]) == (0, frame_count - 1)


@pytest.fixture(scope="module")
def jittered_crops():
    rng = np.random.default_rng(0)
    options = {"scale": 224 / 256, "jitter": 0.25, "near_border": True, "flip": False}
    return [sample_jittered_crop(400, 256, **options, rng=rng) for _ in range(2000)]


def test_crop_sides_vary_by_the_jitter_within_the_frame(jittered_crops):
    widths = [box.width for box in jittered_crops]
    heights = [box.height for box in jittered_crops]
    assert (min(widths), max(widths), min(heights), max(heights)) == (168, 280, 168, 256)


def test_crops_lie_near_either_border(jittered_crops):
    relative_offsets = np.array([box.left / (400 - box.width) for box in jittered_crops])
    assert 0.24 < np.minimum(relative_offsets, 1 - relative_offsets).max() < 0.26
    assert 0.45 < (relative_offsets > 0.5).mean() < 0.55


@pytest.fixture(scope="module")
def step_chunks(tmp_path_factory):
    """The chunk at frame 10 of `STEP_FRAMES`, by whether it is flipped."""
    video = create_video(tmp_path_factory.mktemp("step"), STEP_FRAMES)
    spec = ChunkSpec(crop_size=48, training_chunks=1)
    return {
        flip: render_train_view(spec, video, View(np.array([10]), CropBox(30, 8, 48, 48, flip)))
        for flip in (False, True)
    }


def test_rgb_input_is_the_cropped_center_frame(step_chunks):
    expected = STEP_FRAMES[10][8:56, 30:78].astype(float)
    assert np.abs(step_chunks[False]["rgb"][0] - expected).mean() < 12


def test_flip_mirrors_the_rgb_input(step_chunks):
    assert np.array_equal(step_chunks[True]["rgb"], step_chunks[False]["rgb"][:, :, ::-1])


@pytest.mark.parametrize(("flip", "x_displacement"), [(False, 3), (True, -3)])
def test_flow_stack_is_centered_and_a_flip_negates_x(step_chunks, flip, x_displacement):
    quantized_flow = np.median(step_chunks[flip]["flow"], axis=(0, 1, 2))
    flow_in_pixels = (quantized_flow - 127.5) / 127.5 * 20 * 64 / 256
    expected = [(x_displacement, 2) if field_index == 11 else (0, 0) for field_index in range(5, 15)]
    np.testing.assert_allclose(flow_in_pixels.reshape(10, 2), expected, atol=0.15)


class TestStridedTrainingViews:
    spec = ChunkSpec(strides=(1, 10), crop_size=16)

    @pytest.fixture(scope="class")
    @staticmethod
    def video(tmp_path_factory):
        return create_video(tmp_path_factory.mktemp("indexed"), make_indexed_frames(60))

    @pytest.fixture(scope="class")
    @classmethod
    def views(cls, video):
        return [cls.spec.sample_train_view(video, np.random.default_rng(seed), flip=False) for seed in range(300)]

    def test_every_stride_is_sampled(self, views):
        assert {tuple(np.diff(view.frame_indices)) for view in views} == {(stride,) * 4 for stride in range(1, 11)}

    def test_centers_cover_the_frames_with_a_complete_flow_stack(self, views):
        centers = np.array([view.frame_indices for view in views])
        assert (centers.min(), centers.max()) == (5, 54)

    def test_rendered_frames_are_the_sampled_centers(self, video, views):
        frames = render_train_view(self.spec, video, views[0])["rgb"]
        assert get_frame_indices(frames) == views[0].frame_indices.tolist()
