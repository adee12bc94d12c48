"""Loading one augmented 8×224×224 training clip on one core: `python -m benchmarks.loader VIDEOS`.

The baselines' frame directories contain the same JPEG images as the shards, and every loader samples the same crops.
"""

import importlib.util
import tempfile
from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image

from benchmarks.timing import compare_benchmarks, isolate_benchmark, measure_seconds
from benchmarks.videos import create_parser, find_videos, link_videos, run_kinoray
from kinoray.config.train import ClassifierTrainConfig
from kinoray.data.clip_spec import ClipSpec
from kinoray.data.dataset import Dataset
from kinoray.data.loader import load_batches
from kinoray.data.sampling import BatchSampler
from kinoray.device import WorkerContext
from kinoray.tasks.classification import ClassificationTask

BATCH_SIZE = 8
BATCH_COUNT = 20
TORCHCODEC_BATCH_COUNT = 2  # decoding the video files is much slower
MAX_VIDEO_COUNT = 32
CROP_SIZE = 224
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)

# Each `load_clip_*` function takes the path of a video or its frames, the frame indices, and a `CropBox`.


def load_clip_pil(frame_directory, frame_indices, box):
    """Return a uint8 clip, loaded as the published code does."""
    bounds = (box.left, box.top, box.left + box.width, box.top + box.height)
    images = [Image.open(frame_directory / f"{index:05}.jpg").convert("RGB") for index in frame_indices]
    images = [image.crop(bounds).resize((CROP_SIZE, CROP_SIZE), Image.Resampling.BILINEAR) for image in images]
    if box.flip:
        images = [image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for image in images]
    return torch.from_numpy(np.concatenate(images, axis=2))


def load_clip_pil_normalized(frame_directory, frame_indices, box):
    """Return normalized floats, as the published loader does. kinoray normalizes in the model, on its device."""
    clip = load_clip_pil(frame_directory, frame_indices, box).permute(2, 0, 1).contiguous().float().div(255)
    for channel, mean, std in zip(clip, MEAN * len(frame_indices), STD * len(frame_indices), strict=True):
        channel.sub_(mean).div_(std)
    return clip


def load_clip_opencv(frame_directory, frame_indices, box):
    """Return a uint8 clip, decoded and resized by OpenCV."""
    images = [cv2.imread(str(frame_directory / f"{index:05}.jpg"), cv2.IMREAD_COLOR_RGB) for index in frame_indices]
    return crop_images(images, box)


def load_clip_torchcodec(video_path, frame_indices, box):
    """Return a uint8 clip, decoded from the video file by torchcodec."""
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(video_path, dimension_order="NHWC", seek_mode="approximate")
    return crop_images(decoder.get_frames_at(frame_indices).data.numpy(), box)


def crop_images(images, box):
    """Crop `images` to `box`, resize and flip them with OpenCV, and return them as one tensor."""
    region = np.s_[box.top : box.top + box.height, box.left : box.left + box.width]
    images = [cv2.resize(image[region], (CROP_SIZE, CROP_SIZE)) for image in images]
    if box.flip:
        images = [cv2.flip(image, 1) for image in images]
    return torch.from_numpy(np.stack(images))


def sample_batches(dataset, batch_count):
    """Return the `SampleSpec` lists of the first `batch_count` training steps on `dataset`."""
    sampler = BatchSampler(np.arange(len(dataset)), BATCH_SIZE, seed=0)
    return [sampler.get_batch(step) for step in range(batch_count)]


def create_kinoray_benchmark(scratch_directory):
    """Return a benchmark of one clip from the shards in `scratch_directory`."""
    worker = WorkerContext.initialize(device=torch.device("cpu"), cpu_count=1)
    spec = ClipSpec()
    task = ClassificationTask(Dataset(scratch_directory / "shards"), spec, ClassifierTrainConfig(flip=True))
    batches = sample_batches(task.dataset, BATCH_COUNT)

    def load_all_batches():
        for _ in load_batches(batches, task.load_sample, spec.input_shapes, worker.device, 1):
            pass

    return lambda: measure_seconds(load_all_batches) / (BATCH_SIZE * BATCH_COUNT)


def create_baseline_benchmark(scratch_directory, load_clip):
    """Return a benchmark of one call of `load_clip`, on the videos or frames in `scratch_directory`."""
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    dataset = Dataset(scratch_directory / "shards")
    reads_video_files = load_clip is load_clip_torchcodec

    def get_clip_arguments(sample):
        video = dataset[sample.video_index]
        view = ClipSpec().sample_train_view(video, np.random.default_rng(sample.seed), flip=True)
        path = scratch_directory / ("videos" if reads_video_files else "frames") / video.id
        return path, view.frame_indices.tolist(), view.box

    batch_count = TORCHCODEC_BATCH_COUNT if reads_video_files else BATCH_COUNT
    batches = [[get_clip_arguments(sample) for sample in batch] for batch in sample_batches(dataset, batch_count)]

    def load_all_batches():
        for batch in batches:
            torch.stack([load_clip(*arguments) for arguments in batch])

    return lambda: measure_seconds(load_all_batches) / (BATCH_SIZE * batch_count)


def write_frame_directories(dataset, output_directory):
    """Copy the JPEG frames of each video in `dataset` to `output_directory`/<video id>."""
    for video in dataset:
        frame_directory = output_directory / video.id
        frame_directory.mkdir(parents=True)
        for index, jpeg in enumerate(video.read_images("rgb", range(video.entry.frame_count))):
            (frame_directory / f"{index:05}.jpg").write_bytes(jpeg)


def main():
    videos = find_videos(create_parser(__doc__).parse_args().video_directory)
    loaders = {
        "PIL, as published": load_clip_pil_normalized,
        "PIL, to uint8 only": load_clip_pil,
        "OpenCV": load_clip_opencv,
    }
    if importlib.util.find_spec("torchcodec"):
        loaders["torchcodec"] = load_clip_torchcodec

    with ExitStack() as stack:
        scratch_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        link_videos(videos, scratch_directory / "videos", max(2, min(len(videos), MAX_VIDEO_COUNT)))
        run_kinoray("preprocess", scratch_directory / "videos", "--out", scratch_directory / "shards")
        write_frame_directories(Dataset(scratch_directory / "shards"), scratch_directory / "frames")
        baselines = {
            name: stack.enter_context(isolate_benchmark(create_baseline_benchmark, scratch_directory, load_clip))
            for name, load_clip in loaders.items()
        }
        compare_benchmarks("One training clip", {"shards": create_kinoray_benchmark(scratch_directory)}, baselines)


if __name__ == "__main__":
    main()
