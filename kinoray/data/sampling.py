"""Sampling: which frames of a video form a clip, and which videos form a training batch.

Throughout, `frame_count` is the length of the video and `segment_count` the length of the clip. Each segment reads
`stack_length` consecutive frames (1 for RGB), and the functions return the index of the first of them.

Batches are a pure function of the seed and the step. A resumed run therefore continues exactly, and the number of
workers does not change the contents of a batch.
"""

import functools
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
SamplingProtocol = Literal["sparse", "dense", "twice"]
StoredSampling = Literal["all", "sparse", "dense", "twice"]  # the frames that `preprocess --sampling` stores

DENSE_WINDOW = 64  # frames that a dense clip spans
DENSE_TEST_CLIP_COUNT = 10
STORED_TRAINING_CLIP_COUNT = 4

# The protocols that can be sampled from a dataset, by the `--sampling` that it was preprocessed with.
SUPPORTED_PROTOCOLS: dict[StoredSampling, tuple[SamplingProtocol, ...]] = {
    "all": ("sparse", "dense", "twice"),
    "sparse": ("sparse",),
    "twice": ("sparse", "twice"),
    "dense": ("dense",),
}

# Parts of the seeds, which keep the two random streams independent.
_SHUFFLE_STREAM = 0
_AUGMENTATION_STREAM = 1


def sample_test_frames(
    protocol: SamplingProtocol, frame_count: int, segment_count: int, stack_length: int = 1
) -> Indices:
    """Return the frame indices of the test clips, with shape (clips, segment_count).

    `protocol` sets the number of clips: one for sparse, two for twice and ten for dense.
    """
    if protocol == "dense":
        starts = np.linspace(0, _get_last_dense_start(frame_count), DENSE_TEST_CLIP_COUNT).astype(np.int64)
        return _sample_dense(starts, frame_count, segment_count)
    phases = [[0.5], [0.0]] if protocol == "twice" else [[0.5]]
    return sample_segments(np.array(phases), frame_count, segment_count, stack_length)


def sample_training_frames(
    protocol: SamplingProtocol, frame_count: int, segment_count: int, rng: np.random.Generator, stack_length: int = 1
) -> Indices:
    """Return the frame indices of one training clip, with shape (segment_count,).

    The dense `protocol` takes a window at a random start. The others take a random frame from each segment.
    """
    if protocol == "dense":
        starts = rng.integers(_get_last_dense_start(frame_count) + 1, size=1)
        return _sample_dense(starts, frame_count, segment_count)[0]
    return sample_segments(rng.random(segment_count), frame_count, segment_count, stack_length)


def sample_training_frames_from_stored(
    protocol: SamplingProtocol, frame_count: int, segment_count: int, rng: np.random.Generator
) -> Indices:
    """Like `sample_training_frames`, for a dataset that holds only the frames of `select_stored_frames`."""
    clips = _get_stored_clips(protocol, frame_count, segment_count)
    clip_indices = rng.integers(len(clips), size=1 if protocol == "dense" else segment_count)
    return clips[clip_indices, np.arange(segment_count)]


def select_stored_frames(protocol: SamplingProtocol, frame_count: int, segment_count: int) -> list[int]:
    """Return the sorted indices of the frames that `preprocess --sampling PROTOCOL` stores.

    This function is part of the shard format: the reader calls it to map frame indices to rows.
    """
    return np.unique(_get_stored_clips(protocol, frame_count, segment_count)).tolist()


def sample_segments(
    phases: NDArray[np.float64], frame_count: int, segment_count: int, stack_length: int = 1
) -> Indices:
    """Divide the video into equal segments and return one frame index from each.

    `phases`, in [0, 1), are the relative positions within the segments. They broadcast against (segment_count,).
    """
    start_count = max(1, frame_count - stack_length + 1)
    segment_length = start_count / segment_count
    positions = segment_length * phases + segment_length * np.arange(segment_count)
    return np.minimum(positions.astype(np.int64), start_count - 1)


def sample_strided(phases: NDArray[np.float64], frame_count: int, segment_count: int, stride: int) -> Indices:
    """Return clips whose frames are `stride` apart, with shape (len(phases), segment_count).

    `phases`, in [0, 1), are the relative positions of the clips in the video. A short video reduces the stride.
    """
    span = min(stride * (segment_count - 1), frame_count - 1)
    offsets = np.arange(segment_count) * span // max(1, segment_count - 1)
    return (phases[:, None] * (frame_count - offsets[-1])).astype(np.int64) + offsets


def align_strided_clips(clips: Indices, stride: int) -> Indices:
    """Shift the `clips` of `sample_strided` backward so that they have many frames in common.

    The clips start on the coarsest grid that divides `stride` and still keeps them distinct.
    """
    min_gap = min(np.diff(clips[:, 0]).tolist(), default=0)
    grid_step = next((step for step in range(min(min_gap, stride), 0, -1) if stride % step == 0), 1)
    return clips - (clips[:, :1] - clips[0, 0]) % grid_step


def _get_stored_clips(protocol: SamplingProtocol, frame_count: int, segment_count: int) -> Indices:
    """Return the test clips, followed by a few evenly spaced clips for training."""
    phases = (np.arange(STORED_TRAINING_CLIP_COUNT) + 0.5) / STORED_TRAINING_CLIP_COUNT
    if protocol == "dense":
        starts = (phases * _get_last_dense_start(frame_count)).astype(np.int64)
        training_clips = _sample_dense(starts, frame_count, segment_count)
    else:
        training_clips = sample_segments(phases[:, None], frame_count, segment_count)
    return np.concatenate([sample_test_frames(protocol, frame_count, segment_count), training_clips])


def _sample_dense(starts: Indices, frame_count: int, segment_count: int) -> Indices:
    stride = max(1, DENSE_WINDOW // segment_count)
    return (starts[:, None] + stride * np.arange(segment_count)) % frame_count


def _get_last_dense_start(frame_count: int) -> int:
    return max(0, frame_count - DENSE_WINDOW)


@dataclass(frozen=True)
class SampleSpec:
    """Identifies one training sample."""

    video_index: int  # in the dataset
    seed: tuple[int, ...]  # for frame sampling, cropping and flipping


class BatchSampler:
    """Maps each training step to its batch.

    Args:
        video_indices: The dataset indices of the training videos.
        batch_size: The global batch size, over all workers.
        seed: The seed of the run.
        weights: If given, videos are sampled with replacement, in proportion to these. Otherwise they are shuffled.
        steps_per_epoch: The default is one pass over the videos, rounded up to a whole batch.
    """

    def __init__(
        self,
        video_indices: Indices,
        batch_size: int,
        seed: int,
        weights: np.ndarray | None = None,
        steps_per_epoch: int | None = None,
    ) -> None:
        self.video_indices = video_indices
        self.batch_size = batch_size
        self.seed = seed
        self.weights = weights
        self.steps_per_epoch = steps_per_epoch or math.ceil(len(video_indices) / batch_size)
        self._get_epoch_order = functools.lru_cache(maxsize=2)(self._shuffle_videos)

    def get_batch(self, step: int) -> list[SampleSpec]:
        """Return the global batch of `step`, which is counted from the start of the run."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        order = self._get_epoch_order(epoch)
        start = step_in_epoch * self.batch_size
        return [
            SampleSpec(int(order[position]), (self.seed, _AUGMENTATION_STREAM, epoch, position))
            for position in range(start, start + self.batch_size)
        ]

    def _shuffle_videos(self, epoch: int) -> Indices:
        rng = np.random.default_rng((self.seed, _SHUFFLE_STREAM, epoch))
        sample_count = self.steps_per_epoch * self.batch_size
        if self.weights is not None:
            return rng.choice(self.video_indices, sample_count, p=self.weights / self.weights.sum())
        pass_count = max(1, sample_count // len(self.video_indices))
        passes = [rng.permutation(self.video_indices) for _ in range(pass_count)]
        # The last batch is padded from the start of the epoch, because a small one would skew batch norm statistics.
        return np.resize(np.concatenate(passes), sample_count)
