"""Connecting a job to Ray, and giving the cluster's nodes access to the job's storage."""

import importlib
import logging
import os
import signal
import socket
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from kinoray.cluster.environment import (
    configure_ray_driver,
    get_state_directory,
    get_storage_variables,
    set_storage_variables,
    use_private_ray_environment,
)
from kinoray.cluster.head import get_running_head
from kinoray.cluster.processes import terminate_processes
from kinoray.errors import UserError, require
from kinoray.storage import TEMPORARY_SUFFIX, StoragePath


def get_configured_address() -> str | None:
    """Return RAY_ADDRESS, which Ray sets in a submitted job, or None if it is unset or "local" (a private Ray)."""
    address = os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None


def get_cluster_address() -> str | None:
    """Return the address of the cluster in RAY_ADDRESS or else of `kinoray cluster up`, or None if there is none."""
    if os.environ.get("RAY_ADDRESS"):
        return get_configured_address()
    head = get_running_head()
    return head.address if head else None


def is_ray_available() -> bool:
    """Return whether this process has initialized Ray, RAY_ADDRESS is set, or `kinoray cluster up` is running."""
    is_initialized = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return bool(is_initialized or os.environ.get("RAY_ADDRESS") or get_running_head())


@contextmanager
def open_ray_session(log_path: StoragePath | None = None) -> Iterator[None]:
    """Connect to the cluster at `get_cluster_address()`, or start a private Ray instance that stops on exit.

    Import Ray only inside the block, because it reads its environment on import. Print results only after the block,
    because stdout is redirected to stderr inside it. A session that the caller has already opened is left as it is.

    Args:
        log_path: The file for Ray's log messages. If it is None or remote, they go to `~/.kinoray/ray.log`.

    Raises:
        UserError: If RAY_ADDRESS is a URL or is unreachable.
    """
    address = get_cluster_address()
    require(
        "://" not in (address or ""),
        f"RAY_ADDRESS is {address}, which accepts only submitted jobs. "
        "Submit this command with `ray job submit -- kinoray …`.",
    )
    configure_ray_driver(loopback_only=get_configured_address() is None)
    import ray

    if ray.is_initialized():
        yield
        return
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))  # Ray reports worker deaths on stdout.
        stack.enter_context(_redirect_ray_logs(log_path))
        stack.callback(_shut_down_ray, existing_children=psutil.Process().children(recursive=True))
        _initialize_ray(address)
        signal.signal(signal.SIGTERM, sigterm_handler)  # `ray.init` replaced the handler.
        yield


def _initialize_ray(address: str | None) -> None:
    import ray

    if address is None:
        with use_private_ray_environment():
            ray.init("local", include_dashboard=False, log_to_driver=False, configure_logging=False)
        return
    try:
        ray.init(address, log_to_driver=False, configure_logging=False)
    except (ConnectionError, ValueError) as error:
        raise UserError(f"Cannot connect to Ray at {address}: {error} Check RAY_ADDRESS.") from error


def _shut_down_ray(existing_children: list[psutil.Process]) -> None:
    """Shut down Ray and kill this process's descendants, except `existing_children`, which predate the session."""
    import ray

    # A second Ctrl-C must not interrupt the cleanup and leave orphaned processes.
    sigint_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    new_children = [child for child in psutil.Process().children(recursive=True) if child not in existing_children]
    ray.shutdown()
    terminate_processes([child for child in new_children if not _is_resource_tracker(child)], grace_period_seconds=0)
    signal.signal(signal.SIGINT, sigint_handler)


def _is_resource_tracker(process: psutil.Process) -> bool:
    """Return whether `process` is multiprocessing's resource tracker, which a progress bar's lock can start.

    It exits together with this process, and Python prints a warning if it is killed earlier.
    """
    try:
        return "multiprocessing.resource_tracker" in " ".join(process.cmdline())
    except psutil.Error:
        return False


@contextmanager
def _redirect_ray_logs(log_path: StoragePath | None) -> Iterator[None]:
    default_path = get_state_directory(Path.home()) / "ray.log"
    local_path = Path(log_path.uri) if log_path and log_path.is_local else default_path
    local_path.parent.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(local_path, "w")
    handler.setLevel(logging.INFO)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))

    importlib.import_module("ray.data")  # It installs handlers on import, so it must be imported before they are reset.
    for name in ("ray", "ray.data", "py.warnings"):
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.propagate = False
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        handler.close()


@dataclass(frozen=True)
class StorageAccess:
    """What a task needs to access the job's storage.

    It is passed as a task argument, because Ray would log credentials in a runtime environment.

    Attributes:
        probes: For each path that the job uses, a file or directory that exists only if that path is accessible.
        variables: The driver's S3 credential and endpoint variables.
    """

    probes: Mapping[StoragePath, StoragePath]
    variables: Mapping[str, str] = field(repr=False)

    def activate(self) -> None:
        """Apply the credentials to this process, and raise `UserError` if it cannot access one of the paths.

        Every task calls this first, because nodes can join the cluster while a job runs.
        """
        set_storage_variables(self.variables)
        for path, probe in self.probes.items():
            require(
                probe.exists(),
                f"Node {socket.gethostname()} cannot access {path.uri}. "
                "Use s3://… or gs://…, or a path that is mounted on all nodes.",
            )


@contextmanager
def share_storage_access(
    input_probes: Mapping[StoragePath, StoragePath], output_directory: StoragePath | None = None
) -> Iterator[StorageAccess]:
    """Yield the `StorageAccess` for a job's tasks, after checking it on all current nodes. Requires a Ray session.

    Args:
        input_probes: For each input path, a file or directory whose existence shows that the path is accessible.
        output_directory: The directory that the tasks write to, if any.

    Raises:
        UserError: If a node cannot access an input or `output_directory`.
    """
    with ExitStack() as stack:
        probes = dict(input_probes)
        if output_directory and output_directory.is_local:
            # Another node may have an unrelated directory at the same path, so the probe is a new file.
            probe = output_directory / f"{uuid.uuid4().hex}{TEMPORARY_SUFFIX}"
            probe.write_bytes(b"")
            stack.callback(probe.delete)
            probes[output_directory] = probe
        access = StorageAccess(probes, get_storage_variables())
        _check_other_nodes(access)
        yield access


def _check_other_nodes(access: StorageAccess) -> None:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    driver_node_id = ray.get_runtime_context().get_node_id()
    check_access = ray.remote(num_cpus=0)(_get_access_error)
    result_refs = []
    for node in ray.nodes():
        if node["Alive"] and node["Resources"].get("CPU") and node["NodeID"] != driver_node_id:
            strategy = NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)
            result_refs.append(check_access.options(scheduling_strategy=strategy).remote(access))
    for message in ray.get(result_refs):
        if message is not None:
            raise UserError(message)


def _get_access_error(access: StorageAccess) -> str | None:
    try:
        access.activate()
    except (UserError, OSError) as error:
        return str(error)
    return None
