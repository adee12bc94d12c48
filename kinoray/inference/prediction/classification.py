"""Computes a classifier's probabilities for a video, and the embeddings that they are computed from."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from kinoray.data.dataset import StoredVideo
from kinoray.data.transforms import VideoReader
from kinoray.device import WorkerContext
from kinoray.inference.prediction.in_memory_video import InMemoryVideo, decode_test_images
from kinoray.inference.prediction.inputs import InputVideo
from kinoray.models.base import Classifier
from kinoray.tasks.classification_metrics import compute_probabilities


@dataclass(frozen=True)
class Prediction:
    """A classifier's output for one video or one window."""

    probabilities: NDArray[np.float64]  # (classes,)
    embeddings: NDArray[np.float32]  # (clips, features)

    def get_scores(self, classes: Sequence[str]) -> dict[str, float]:
        """Return the probabilities by class name, given the model's `classes`."""
        return dict(zip(classes, self.probabilities.tolist(), strict=True))


def load_test_video(model: Classifier, video_id: str, video: InputVideo) -> StoredVideo | InMemoryVideo:
    """Return a reader for the images of `video` that `model` is tested on, decoding them unless they are stored."""
    if isinstance(video, StoredVideo):
        return video
    return decode_test_images(video_id, video, model.get_input_spec(), model.metadata.frame_config)


def classify_video(model: Classifier, video: VideoReader, worker: WorkerContext) -> Prediction:
    """Return the prediction of `model`, which is on the device of `worker`, for the test views of `video`."""
    with record_head_inputs(model) as head_inputs:
        (logits,) = model.predict_logits([video], worker)
    view_count = len(model.get_input_spec().get_test_views(video))
    probabilities = compute_probabilities(logits, model.metadata.multi_label)
    return Prediction(probabilities, compute_embeddings(head_inputs, view_count))


@contextmanager
def record_head_inputs(model: Classifier) -> Iterator[list[list[Tensor]]]:
    """Yield a list for each head layer of `model`, which collects the layer's input on every call.

    The inputs are averaged over any spatial and temporal axes, to the shape (rows, features).
    """

    def record_input(recorded: list[Tensor], _layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        features = inputs[0].float()
        recorded.append(features.reshape(*features.shape[:2], -1).mean(2))

    head_inputs: list[list[Tensor]] = []
    with ExitStack() as hooks:
        for layer in model.get_head_layers():
            head_inputs.append([])
            hooks.enter_context(layer.register_forward_pre_hook(partial(record_input, head_inputs[-1])))
        yield head_inputs


def compute_embeddings(head_inputs: list[list[Tensor]], clip_count: int) -> NDArray[np.float32]:
    """Return embeddings (clip_count, features) from the `head_inputs` that `record_head_inputs` collected.

    Each layer's rows are averaged within each clip, and the features of the layers are concatenated.
    """
    layer_means = [torch.cat(inputs).unflatten(0, (clip_count, -1)).mean(1) for inputs in head_inputs]
    return torch.cat(layer_means, dim=1).cpu().numpy()
