"""The code that runs in each Ray Train worker: joining the process group, and calling the worker function.

Ray Train's controller process also imports this module and must not import torch, so torch is imported in functions.
"""

import errno
import faulthandler
import os
import pickle
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import ray
import ray.train
from ray.train.backend import Backend, BackendConfig

from kinoray.cluster.environment import set_gc_thresholds, set_gloo_interface
from kinoray.cluster.session import StorageAccess
from kinoray.config.train import Precision
from kinoray.errors import UserError
from kinoray.training.events import Event, WorkersStarted

# Ray detects a dead worker, and the stall timeout a hung one. In an evaluation, one worker may wait hours for another.
PROCESS_GROUP_TIMEOUT = timedelta(days=1)

# A restart cannot fix these errors, so they are reported to the user at once.
_PERSISTENT_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)
_STDERR_FILENO = 2


@dataclass(frozen=True, kw_only=True)
class WorkerSpec:
    """The arguments of a worker.

    Attributes:
        function_ref: Ray's reference to the pickled worker function, `function(worker, report)`.
        event_queue: The handle of the `EventQueue` actor.
        storage_access: The job's storage credentials, and the paths that every node must see.
        precision: The compute precision.
        cpu_count: The number of cores for this worker.
        loader_threads: The number of data-loading threads, by default `cpu_count`.
        stall_timeout_seconds: The worker exits if it reports no event for this long. None disables the timeout.
    """

    function_ref: Any
    event_queue: Any
    storage_access: StorageAccess
    precision: Precision
    cpu_count: int
    loader_threads: int | None
    stall_timeout_seconds: float | None


@dataclass(frozen=True)
class WorkerResult:
    """The last message of a successful job: the `value` that the worker function returned on rank 0."""

    value: Any


def run_worker(spec: WorkerSpec) -> None:
    """Call the worker function of `spec`, and send its result or its `UserError` to the driver.

    Any other exception propagates, so that Ray Train restarts the workers.
    """
    set_gc_thresholds()
    import torch

    message: WorkerResult | UserError | None
    try:
        message = _call_worker_function(spec)
    except UserError as error:  # It would recur after a restart.
        message = error
    except OSError as error:
        if error.errno not in _PERSISTENT_ERRNOS:
            raise
        message = UserError(f"{error}. Fix that, then repeat the command to resume.")
    except torch.OutOfMemoryError:
        message = UserError(
            "The GPU ran out of memory. In training, raise --accumulate: gradient accumulation uses less memory "
            "for the same batch size."
        )
    finally:
        faulthandler.cancel_dump_traceback_later()
    if message is not None:
        ray.get(spec.event_queue.put.remote(pickle.dumps(message)))


def _call_worker_function(spec: WorkerSpec) -> WorkerResult | None:
    """Return the result on rank 0, and None on the other ranks."""
    import ray.train.torch
    import torch

    from kinoray.device import WorkerContext

    spec.storage_access.activate()
    function = pickle.loads(ray.get(spec.function_ref))
    device = ray.train.torch.get_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)  # NCCL sends Python objects through the current device, which is per thread.
    worker = WorkerContext.initialize(
        spec.precision, device=device, cpu_count=spec.cpu_count, loader_threads=spec.loader_threads
    )

    def report(event: Event) -> None:
        if spec.stall_timeout_seconds:
            # Each event restarts the timer. On a timeout, the worker logs its stack and exits, and Ray restarts all.
            log_file = sys.__stderr__ or _STDERR_FILENO
            faulthandler.dump_traceback_later(spec.stall_timeout_seconds, exit=True, file=log_file)
        if worker.rank == 0:
            spec.event_queue.put.remote(pickle.dumps(event))

    report(WorkersStarted(worker.describe_hardware()))
    value = function(worker, report)
    return WorkerResult(value) if worker.rank == 0 else None


@dataclass
class ProcessGroupConfig(BackendConfig):
    """Makes Ray Train form a torch process group with `backend`, "gloo" or "nccl".

    It replaces Ray's `TorchConfig`, which lets torch's store listen on every network interface and makes the
    controller import torch.
    """

    backend: str = "gloo"

    @property
    def backend_cls(self) -> type[Backend]:
        return _ProcessGroupBackend


class _ProcessGroupBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        if len(worker_group) > 1:
            store_socket = worker_group.execute_single(0, _open_store_socket)
            worker_group.execute(_join_process_group, backend_config.backend, store_socket)


@dataclass(frozen=True)
class _StoreSocket:
    """The listening socket of torch's `TCPStore`."""

    host: str
    port: int
    file_descriptor: int  # valid only on rank 0


def _open_store_socket() -> _StoreSocket:
    """Listen on a free port of this node's Ray address, and on no other interface."""
    host = ray.util.get_node_ip_address()
    server = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = server.getsockname()[1]
    return _StoreSocket(host, port, server.detach())


def _join_process_group(backend: str, store_socket: _StoreSocket) -> None:
    set_gc_thresholds()
    import torch.distributed as dist

    # By default Gloo resolves the host name, which often gives the loopback address.
    node_address = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == node_address for address in addresses):
            set_gloo_interface(interface)
    if backend == "gloo" and sys.platform == "linux":
        # When it wakes on a busy core, Gloo's thread would preempt the thread whose lock it then spins on.
        # SCHED_BATCH prevents that, and new threads inherit it. Some sandboxes reject the call.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

    context = ray.train.get_context()
    rank = context.get_world_rank()
    world_size = context.get_world_size()
    store = dist.TCPStore(
        store_socket.host,
        store_socket.port,
        world_size,
        is_master=rank == 0,
        timeout=PROCESS_GROUP_TIMEOUT,
        master_listen_fd=store_socket.file_descriptor if rank == 0 else None,
    )
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=PROCESS_GROUP_TIMEOUT)
