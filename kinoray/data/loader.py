"""Prefetching samples and batches in threads. JPEG decoding and resizing release the GIL."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

PREFETCH_BATCHES = 2
THREAD_NAME_PREFIX = "loader"

# Input pixels per forward pass at test time, by device type. A CPU is fastest when the activations fit its cache.
PIXELS_PER_FORWARD = {"cpu": 16 * 224**2, "cuda": 256 * 224**2}


@dataclass(frozen=True)
class Batch[Item]:
    """Loaded items, with their model inputs and targets."""

    items: Sequence[Item]
    inputs: dict[str, torch.Tensor]  # by input name: uint8, (len(items), *shape), on the device
    targets: list[Any]


@dataclass(frozen=True)
class _PendingBatch[Item]:
    items: Sequence[Item]
    inputs: dict[str, torch.Tensor]  # in host memory, and complete once every target is
    targets: list[Future[Any]]


def prefetch_items[Item, Result](
    load_item: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Iterator[Result]:
    """Like `map(load_item, items)`, with up to `thread_count` items loading ahead. For items that differ in shape."""
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(thread_count, THREAD_NAME_PREFIX) as pool:
        for item in items:
            pending.append(pool.submit(load_item, item))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()


def load_batches[Item](
    item_batches: Iterable[Sequence[Item]],
    load_sample: Callable[[Item, dict[str, NDArray[np.uint8]]], Any],
    input_shapes: Mapping[str, Sequence[int]],
    device: torch.device,
    thread_count: int,
) -> Iterator[Batch[Item]]:
    """Yield one `Batch` for each of `item_batches`, in order, while the next ones load.

    Args:
        item_batches: The items of each batch.
        load_sample: Called as `load_sample(item, out)`. It writes the item's pixels into the arrays of `out`, which
            are views of the batch's memory by input name, and returns the item's target.
        input_shapes: The shape of one sample, by input name.
        device: The device that the inputs are copied to.
        thread_count: The number of threads that call `load_sample`.
    """
    copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
    pending: deque[_PendingBatch[Item]] = deque()
    pool = ThreadPoolExecutor(thread_count, THREAD_NAME_PREFIX)

    def submit_batch(items: Sequence[Item]) -> _PendingBatch[Item]:
        inputs = {
            name: torch.empty(len(items), *shape, dtype=torch.uint8, pin_memory=copy_stream is not None)
            for name, shape in input_shapes.items()
        }
        arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
        targets = [
            pool.submit(load_sample, item, {name: array[index] for name, array in arrays.items()})
            for index, item in enumerate(items)
        ]
        return _PendingBatch(items, inputs, targets)

    def collect_batch(batch: _PendingBatch[Item]) -> Batch[Item]:
        targets = [future.result() for future in batch.targets]
        inputs = batch.inputs if copy_stream is None else _copy_to_gpu(batch.inputs, device, copy_stream)
        return Batch(batch.items, inputs, targets)

    try:
        for items in item_batches:
            pending.append(submit_batch(items))
            if len(pending) > PREFETCH_BATCHES:
                yield collect_batch(pending.popleft())
        while pending:
            yield collect_batch(pending.popleft())
    finally:
        pool.shutdown(cancel_futures=True)


def _copy_to_gpu(
    tensors: dict[str, torch.Tensor], device: torch.device, copy_stream: torch.cuda.Stream
) -> dict[str, torch.Tensor]:
    """Copy on a separate CUDA stream, so that the transfer overlaps the previous step."""
    with torch.cuda.stream(copy_stream):
        copies = {name: tensor.to(device, non_blocking=True) for name, tensor in tensors.items()}
    compute_stream = torch.cuda.current_stream(device)
    compute_stream.wait_stream(copy_stream)
    for copy in copies.values():
        copy.record_stream(compute_stream)
    return copies
