import threading

import pytest
import torch

from kinoray.data.loader import THREAD_NAME_PREFIX, load_batches, prefetch_items

FAILING_ITEM = 6


def load_sample(item, out):
    out["rgb"][:] = item
    out["flow"][:] = 10 * item
    return 12 // (FAILING_ITEM - item)


def create_loader(item_batches):
    return load_batches(item_batches, load_sample, {"rgb": (2,), "flow": (1, 3)}, torch.device("cpu"), thread_count=3)


def test_batches_keep_item_order():
    batches = list(create_loader([[0, 1], [2], [3, 4], [5]]))
    assert torch.cat([batch.inputs["rgb"] for batch in batches])[:, 0].tolist() == [0, 1, 2, 3, 4, 5]
    assert [batch.targets for batch in batches] == [[2, 2], [3], [4, 6], [12]]


def test_batch_has_one_tensor_per_input():
    (batch,) = create_loader([[1, 2]])
    assert {name: tensor.tolist() for name, tensor in batch.inputs.items()} == {
        "rgb": [[1, 1], [2, 2]],
        "flow": [[[10, 10, 10]], [[20, 20, 20]]],
    }


def test_error_is_raised_after_preceding_batches():
    loader = create_loader([[0], [1], [FAILING_ITEM]])
    assert [next(loader).items, next(loader).items] == [[0], [1]]
    with pytest.raises(ZeroDivisionError):
        next(loader)


def test_threads_exit_after_error():
    with pytest.raises(ZeroDivisionError):
        list(create_loader([[0], [FAILING_ITEM], [1], [2]]))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith(THREAD_NAME_PREFIX)]


def test_prefetching_keeps_item_order():
    assert list(prefetch_items(str, range(10), thread_count=3)) == list("0123456789")
