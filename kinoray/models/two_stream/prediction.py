"""Fully convolutional testing of a two-stream model, on whole frames and their horizontal flips."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kinoray.data.chunk_spec import ChunkSpec
from kinoray.data.loader import PIXELS_PER_FORWARD, prefetch_items
from kinoray.data.schema import Stream
from kinoray.data.transforms import VideoReader, flip_horizontally
from kinoray.device import WorkerContext

MAX_FEATURES_PER_FORWARD = 2**24  # after an early fusion the feature maps are large, so few clips fit at once

type _Frames = dict[Stream, NDArray[np.uint8]]  # for each stream, (chunks, height, width, channels)


class TowersAndHeads(Protocol):
    """The methods of the model that `predict_video_logits` calls."""

    def extract_features(self, stream: str, frames: Tensor) -> Tensor: ...

    def compute_head_logits(self, features: Mapping[str, Tensor]) -> Tensor: ...

    def combine_head_logits(self, logits: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class _TestChunks:
    """The distinct chunks of a video's test clips."""

    views: list[_Frames]  # the chunks as they are, and with `test_flips` also flipped
    clip_indices: NDArray[np.intp]  # (clips, chunks per clip), which index the chunks of a view


@torch.inference_mode()
def predict_video_logits(
    model: TowersAndHeads, spec: ChunkSpec, videos: Iterable[VideoReader], worker: WorkerContext
) -> Iterator[NDArray[np.float32]]:
    """Yield the logits (classes,) of `model` for each of `videos`, averaged over the test clips and flips of `spec`.

    The towers run once on each chunk, however many clips contain it. The model must be on `worker.device`.
    """
    for chunks in prefetch_items(partial(_load_test_chunks, spec), videos, worker.loader_threads):
        with worker.autocast():
            logits = [_predict_clips(model, view, chunks.clip_indices, worker.device) for view in chunks.views]
        yield model.combine_head_logits(torch.cat(logits).mean(0, keepdim=True))[0].cpu().numpy()


def _load_test_chunks(spec: ChunkSpec, video: VideoReader) -> _TestChunks:
    clip_centers = spec.get_test_centers(video.get_length("rgb"))
    centers, clip_indices = np.unique(clip_centers, return_inverse=True)
    frames = {stream: spec.render_whole_frames(video, stream, centers) for stream in spec.streams}
    views = [frames, _flip_frames(frames)] if spec.test_flips else [frames]
    return _TestChunks(views, clip_indices.reshape(clip_centers.shape))


def _flip_frames(frames: _Frames) -> _Frames:
    flipped = {stream: images.copy() for stream, images in frames.items()}
    for stream, images in flipped.items():
        for image in images:
            flip_horizontally(image, stream)
    return flipped


def _predict_clips(model: TowersAndHeads, frames: _Frames, clip_indices: NDArray, device: torch.device) -> Tensor:
    """Return the logits (clips, heads, classes)."""
    features = {stream: _extract_features(model, stream, images, device) for stream, images in frames.items()}
    features_per_clip = clip_indices.shape[1] * next(iter(features.values()))[0].numel()
    clips_per_forward = max(1, MAX_FEATURES_PER_FORWARD // features_per_clip)
    logits = []
    for indices in torch.from_numpy(clip_indices).split(clips_per_forward):
        clip_features: dict[str, Tensor] = {stream: maps[indices].movedim(-1, 2) for stream, maps in features.items()}
        logits.append(model.compute_head_logits(clip_features))
    return torch.cat(logits)


def _extract_features(model: TowersAndHeads, stream: Stream, images: NDArray[np.uint8], device: torch.device) -> Tensor:
    """Return (chunks, height, width, channels), so that indexing the chunks keeps the memory layout channels-last."""
    _, height, width, _ = images.shape
    frames_per_forward = max(1, PIXELS_PER_FORWARD[device.type] // (height * width))
    batches = torch.from_numpy(images).to(device).split(frames_per_forward)
    return torch.cat([model.extract_features(stream, batch) for batch in batches]).movedim(1, -1)
