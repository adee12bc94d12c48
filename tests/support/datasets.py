"""Helpers that create datasets and summarize them."""

import io
from contextlib import redirect_stderr

import cv2

from kinoray.pipelines.config import PreprocessConfig
from kinoray.pipelines.preprocess import preprocess_videos
from kinoray.video.flow import compute_flow_images
from kinoray.video.frame_config import FrameConfig


def preprocess(source, out, **options):
    """Preprocess the videos in `source` into `out` with the `options` of `PreprocessConfig`; return the dataset."""
    return preprocess_videos(PreprocessConfig(source=str(source), out=str(out), **options))


def preprocess_with_stderr(source, out, **options):
    """Like `preprocess`, but return the dataset and stderr. Unlike `capsys`, it works in fixtures of any scope."""
    with redirect_stderr(io.StringIO()) as stderr:
        dataset = preprocess(source, out, **options)
    return dataset, stderr.getvalue()


def get_splits(dataset):
    """Return each video's split in the first fold, by id."""
    return {video.id: video.entry.splits[0] for video in dataset}


def get_failures(dataset):
    """Return the reason for each failed video, by id."""
    return {failure.id: failure.reason for failure in dataset.manifest.failures}


class InMemoryVideo:
    """A `VideoReader` over RGB `frames`, with DIS optical flow if `with_flow`."""

    id = "video"

    def __init__(self, frames, with_flow=False):
        height, width, _ = frames[0].shape
        self.size = (width, height)
        jpegs = [cv2.imencode(".jpg", frame[..., ::-1])[1].tobytes() for frame in frames]
        self._images = {"rgb": jpegs}
        if with_flow:
            self._images["flow"] = [image.data for image in compute_flow_images(jpegs, FrameConfig(flow="dis"))]

    def get_length(self, stream):
        image_count = len(self._images[stream])
        return image_count // 2 if stream == "flow" else image_count

    def read_images(self, stream, indices):
        return [self._images[stream][index] for index in indices]
