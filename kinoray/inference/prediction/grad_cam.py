"""Grad-CAM (Selvaraju et al., 2017): the regions of each frame that contribute most to a class's logit."""

from collections.abc import Sequence
from contextlib import ExitStack

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from kinoray.data.sampling import Indices
from kinoray.data.transforms import CropBox, VideoReader, render_crops
from kinoray.device import WorkerContext
from kinoray.errors import require
from kinoray.models.base import Classifier
from kinoray.visualization.overlay import overlay_heatmap
from kinoray.visualization.plots import plot_image_rows

THUMBNAIL_LONG_SIDE = 192
THUMBNAILS_PER_ROW = 8


def plot_grad_cam(
    model: Classifier, video: VideoReader, class_index: int, class_description: str, worker: WorkerContext
) -> bytes:
    """Return a PNG of the test view with the highest logit for a class: its frames, and below them their heatmaps.

    Args:
        model: The classifier, on the device of `worker`.
        video: The video to explain.
        class_index: The class to explain.
        class_description: How the captions refer to that class.
        worker: Gives the device.
    """
    spec = model.get_input_spec()
    views = spec.get_test_views(video)
    inputs = [torch.from_numpy(pixels).to(worker.device) for pixels in spec.render_test_views(video, views).values()]
    view_index = 0
    if len(views) > 1:
        with torch.no_grad():
            view_index = int(model(*inputs)[:, class_index].argmax())
    heatmaps = compute_grad_cam(model, [tensor[view_index : view_index + 1] for tensor in inputs], class_index)
    scale = 255 / max(float(heatmaps.max()), 1e-30)  # one scale for all frames, so that they can be compared
    scaled_heatmaps = np.rint(heatmaps * scale).astype(np.uint8)

    view = views[view_index]
    frame_indices = np.minimum(view.frame_indices, video.get_length("rgb") - 1)
    thumbnails = _render_thumbnails(video, frame_indices, view.box)
    overlays = [overlay_heatmap(image, heatmap) for image, heatmap in zip(thumbnails, scaled_heatmaps, strict=True)]
    rows = []
    for start in range(0, len(frame_indices), THUMBNAILS_PER_ROW):
        columns = slice(start, start + THUMBNAILS_PER_ROW)
        frame_list = ", ".join(map(str, frame_indices[columns]))
        rows.append((f"{video.id}, frames {frame_list}", np.hstack(thumbnails[columns])))
        rows.append((f"Grad-CAM for {class_description}", np.hstack(overlays[columns])))
    return plot_image_rows(rows)


def compute_grad_cam(model: Classifier, inputs: Sequence[Tensor], class_index: int) -> NDArray[np.float32]:
    """Return non-negative heatmaps (time, height, width) for the logit of `class_index`.

    `inputs` are the model's inputs for a batch of one clip. If the model names several Grad-CAM layers, such as one
    for each stream, their contributions are added.
    """
    feature_maps: list[Tensor] = []

    def record_output(_layer: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        feature_maps.append(output.detach().requires_grad_())
        return feature_maps[-1].clone()  # the next layer may modify its input in place

    with ExitStack() as hooks, torch.enable_grad():
        for layer in model.get_grad_cam_layers():
            hooks.enter_context(layer.register_forward_hook(record_output))
        gradients = torch.autograd.grad(model(*inputs)[0, class_index], feature_maps)
    require(all(features.ndim == 4 for features in feature_maps), "--explain requires a convolutional network.")

    frame_count, height, width = inputs[0].shape[1:4]
    heatmaps = np.zeros((frame_count, height, width), np.float32)
    for features, gradient in zip(feature_maps, gradients, strict=True):
        channel_weights = gradient.mean((2, 3), keepdim=True)
        activation_maps = (features.detach() * channel_weights).sum(1).cpu().numpy()
        for frame_index in range(frame_count):
            map_index = frame_index * len(activation_maps) // frame_count  # temporal pooling leaves fewer maps
            heatmaps[frame_index] += cv2.resize(activation_maps[map_index], (width, height))
    return np.maximum(heatmaps, 0)


def _render_thumbnails(video: VideoReader, frame_indices: Indices, box: CropBox) -> list[NDArray[np.uint8]]:
    long_side = max(box.width, box.height)
    height = max(1, round(THUMBNAIL_LONG_SIDE * box.height / long_side))
    width = max(1, round(THUMBNAIL_LONG_SIDE * box.width / long_side))
    thumbnails = np.empty((1, len(frame_indices), height, width, 3), np.uint8)
    render_crops(video, "rgb", frame_indices[None, :, None], [box], thumbnails)
    return list(thumbnails[0])
