"""Batched TV-L1 optical flow (Zach, Pock and Bischof, 2007) in torch, for a GPU or a CPU.

The weights are OpenCV's defaults, with which the published flow images were computed. The iteration counts are fixed
instead of ending at a tolerance, so the flow of a frame pair does not depend on the rest of its batch.
"""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

TAU = 0.25  # time step of the dual variables
LAMBDA = 0.15  # weight of the data term
THETA = 0.3  # coupling between the data and smoothness terms
PYRAMID_SCALE = 0.8
MIN_PYRAMID_SIDE = 16
WARP_COUNT = 5
ITERATIONS_PER_WARP = (30, 30, 60, 90, 120)  # for each pyramid level, from finest to coarsest
MEDIAN_FILTER_INTERVAL = 30  # in iterations
CPU_CACHE_PIXELS = 2**16  # about as many pixels as a CPU core can process within its cache


@torch.inference_mode()
def compute_tvl1_flow(frames: NDArray[np.uint8], device: str | None = None) -> NDArray[np.float32]:
    """Compute the flow between consecutive frames.

    Args:
        frames: Grayscale frames of shape (n + 1, height, width).
        device: The torch device. The default is a GPU if there is one.

    Returns:
        Flow in pixels of shape (n, 2, height, width), with x before y.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    pyramid = _build_pyramid(torch.from_numpy(frames).to(device).float()[:, None])

    flow = torch.zeros(len(frames) - 1, 2, *pyramid[-1].shape[2:], device=device)
    for images, iteration_count in reversed(list(zip(pyramid, ITERATIONS_PER_WARP, strict=False))):
        height, width = images.shape[2:]
        upscale_factors = flow.new_tensor([width / flow.shape[3], height / flow.shape[2]]).view(2, 1, 1)
        flow = _resize_images(flow, [height, width]) * upscale_factors
        chunk_size = max(1, CPU_CACHE_PIXELS // (height * width)) if device == "cpu" else len(flow)
        chunks = zip(images[:-1].split(chunk_size), images[1:].split(chunk_size), flow.split(chunk_size), strict=True)
        flow = torch.cat([_refine_flow(first, second, initial, iteration_count) for first, second, initial in chunks])
    return flow.cpu().numpy()


def _build_pyramid(images: Tensor) -> list[Tensor]:
    """Return `images` at each pyramid level, from finest to coarsest."""
    pyramid = [images]
    while len(pyramid) < len(ITERATIONS_PER_WARP) and min(images.shape[2:]) * PYRAMID_SCALE >= MIN_PYRAMID_SIDE:
        images = _resize_images(images, [round(side * PYRAMID_SCALE) for side in images.shape[2:]])
        pyramid.append(images)
    return pyramid


def _refine_flow(first: Tensor, second: Tensor, flow: Tensor, iteration_count: int) -> Tensor:
    """Solve one pyramid level. The frames have shape (n, 1, height, width), and `flow` (n, 2, height, width)."""
    padded = F.pad(second, (1, 1, 1, 1), mode="replicate")
    difference_x = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]
    difference_y = padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
    second_with_gradient = torch.cat([second, difference_x / 2, difference_y / 2], dim=1)
    dual_x = torch.zeros_like(flow)
    dual_y = torch.zeros_like(flow)
    flow_dx = torch.zeros_like(flow)
    flow_dy = torch.zeros_like(flow)
    norm = torch.zeros_like(flow)

    for _ in range(WARP_COUNT):
        # Linearized around the current flow, the brightness difference is `residual + gradient · flow`.
        warped, gradient = _warp_images(second_with_gradient, flow).split([1, 2], dim=1)
        residual = warped - first - (gradient * flow).sum(1, keepdim=True)
        inverse_squared_norm = 1 / gradient.square().sum(1, keepdim=True).clamp_min(1e-6)
        scaled_residual = residual * inverse_squared_norm
        scaled_gradient = gradient * inverse_squared_norm
        for iteration in range(iteration_count):
            if iteration % MEDIAN_FILTER_INTERVAL == 0:
                flow = _apply_median_filter(flow)
            # Data term: step along the gradient to cancel the brightness difference, by at most λθ.
            step = torch.addcmul(scaled_residual, scaled_gradient[:, :1], flow[:, :1])
            step.addcmul_(scaled_gradient[:, 1:], flow[:, 1:])
            flow.addcmul_(step.clamp_(-LAMBDA * THETA, LAMBDA * THETA), gradient, value=-1)
            # Smoothness term: add θ times the divergence of the dual field, then update the dual field.
            flow.add_(dual_x, alpha=THETA).add_(dual_y, alpha=THETA)
            flow[..., 1:].sub_(dual_x[..., :-1], alpha=THETA)
            flow[..., 1:, :].sub_(dual_y[..., :-1, :], alpha=THETA)
            torch.sub(flow[..., 1:], flow[..., :-1], out=flow_dx[..., :-1])
            torch.sub(flow[..., 1:, :], flow[..., :-1, :], out=flow_dy[..., :-1, :])
            torch.mul(flow_dx, flow_dx, out=norm).addcmul_(flow_dy, flow_dy).sqrt_().mul_(TAU / THETA).add_(1)
            dual_x.add_(flow_dx, alpha=TAU / THETA).div_(norm)
            dual_y.add_(flow_dy, alpha=TAU / THETA).div_(norm)
    return flow


def _warp_images(images: Tensor, flow: Tensor) -> Tensor:
    """Sample `images` at the positions that `flow` points to, with zeros outside the frame."""
    height, width = flow.shape[2:]
    x = (torch.arange(width, device=flow.device) + 0.5 + flow[:, 0]) * (2 / width) - 1
    y = (torch.arange(height, device=flow.device)[:, None] + 0.5 + flow[:, 1]) * (2 / height) - 1
    return F.grid_sample(images, torch.stack([x, y], dim=-1), mode="bicubic", align_corners=False)


def _apply_median_filter(flow: Tensor) -> Tensor:
    """Take a median of five along rows and then columns, which approximates a 5×5 median much more cheaply."""
    flow = F.pad(flow, (2, 2, 2, 2), mode="replicate")
    for dim in (3, 2):
        a, b, c, d, e = (flow.narrow(dim, start, flow.shape[dim] - 4) for start in range(5))
        # The middle two of a, b, c and d, in either order. The median of five is the median of these and e.
        first_middle = a.minimum(b).maximum(c.minimum(d))
        second_middle = a.maximum(b).minimum(c.maximum(d))
        flow = e.minimum(first_middle.maximum(second_middle)).maximum(first_middle.minimum(second_middle))
    return flow


def _resize_images(images: Tensor, size: list[int]) -> Tensor:
    return F.interpolate(images, size, mode="bilinear", align_corners=False)
