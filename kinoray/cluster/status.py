"""Queries a cluster's nodes and jobs, and checks that the tracking store and storage are reachable."""

import os
import sqlite3
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any
from urllib.parse import quote

from kinoray.cluster.environment import configure_ray_job_client
from kinoray.cluster.head import Head, get_running_head
from kinoray.cluster.services import get_tracking_file, get_tracking_uri, redact_credentials
from kinoray.cluster.session import get_configured_address
from kinoray.errors import UserError, require
from kinoray.storage import StoragePath

REQUEST_TIMEOUT_SECONDS = 10
MAX_LISTED_NODES = 10_000


@dataclass(frozen=True)
class NodeStatus:
    """The state and total resources of a node. The field names are the JSON keys."""

    address: str
    head: bool
    alive: bool
    cpus: float
    gpus: float
    memory_bytes: float


@dataclass(frozen=True)
class JobStatus:
    """The state of a Ray job. The field names are the JSON keys."""

    id: str | None
    status: str
    command: str

    @property
    def is_finished(self) -> bool:
        """Whether the job has succeeded, failed or been stopped."""
        return self.status not in ("PENDING", "RUNNING")


@dataclass(frozen=True)
class RayStatus:
    """The nodes and jobs of a cluster, or the `error` that prevented listing them."""

    nodes: tuple[NodeStatus, ...] = ()
    jobs: tuple[JobStatus, ...] = ()
    error: str | None = None

    def to_json(self) -> dict[str, Any]:
        """Return this status's entries in the output of `kinoray cluster status --json`."""
        if self.error is not None:
            return {"running": False, "error": self.error}
        return {"nodes": [asdict(node) for node in self.nodes], "jobs": [asdict(job) for job in self.jobs]}


@dataclass(frozen=True)
class ServiceStatus:
    """The result of checking the service at `location`. `error` is None if it is reachable."""

    location: str
    error: str | None = None

    def to_json(self) -> dict[str, Any]:
        """Return this status's entry in the output of `kinoray cluster status --json`."""
        return {"place": self.location, "answers": self.error is None, "error": self.error}


@dataclass(frozen=True)
class ClusterStatus:
    """The state of a cluster and of the services that its jobs use. No field contains credentials.

    Attributes:
        address: The cluster's address, or None if there is no cluster.
        head: The head of `kinoray cluster up`, if that is the cluster at `address`.
        ray: The cluster's nodes and jobs, or None if there is no cluster.
        tracking: The state of the MLflow tracking store.
        storage: The state of the storage.
    """

    address: str | None
    head: Head | None
    ray: RayStatus | None
    tracking: ServiceStatus
    storage: ServiceStatus

    def to_json(self) -> dict[str, Any]:
        """Return the output of `kinoray cluster status --json`."""
        result: dict[str, Any] = {"running": self.address is not None}
        if self.head:
            result |= self.head.to_json()
        elif self.address:
            result["address"] = self.address
        if self.ray:
            result |= self.ray.to_json()
        return result | {"tracking": self.tracking.to_json(), "storage": self.storage.to_json()}


def get_cluster_status(storage_path: str | None = None) -> ClusterStatus:
    """Return the status of the cluster in RAY_ADDRESS or else of `kinoray cluster up`, and of its services.

    `storage_path` is passed to `get_storage_status`.
    """
    configure_ray_job_client()
    address = None
    head = None
    ray_status = None
    if configured_address := get_configured_address():
        address = redact_credentials(configured_address)
        ray_status = get_ray_status(configured_address)
    elif head := get_running_head():
        address = head.address
        ray_status = get_ray_status(head.dashboard_url)
    return ClusterStatus(
        address=address,
        head=head,
        ray=ray_status,
        tracking=get_tracking_status(),
        storage=get_storage_status(storage_path),
    )


def get_ray_status(address: str) -> RayStatus:
    """Return the nodes and jobs of the cluster at `address`, which is a dashboard URL or a GCS address."""
    from ray.job_submission import JobSubmissionClient
    from ray.util.state import list_nodes

    try:
        client = JobSubmissionClient(address)
        jobs = client.list_jobs()
        nodes = list_nodes(client.get_address(), limit=MAX_LISTED_NODES, timeout=REQUEST_TIMEOUT_SECONDS)
    except Exception as error:  # Ray, requests and gRPC raise unrelated exception types.
        return RayStatus(error=f"{redact_credentials(error).strip()} Check RAY_ADDRESS and RAY_AUTH_TOKEN.")
    nodes = sorted(nodes, key=lambda node: (not node.is_head_node, node.node_ip))
    jobs = sorted(jobs, key=lambda job: job.start_time or 0)
    return RayStatus(nodes=tuple(map(_convert_node, nodes)), jobs=tuple(map(_convert_job, jobs)))


def _convert_node(node: Any) -> NodeStatus:
    resources = node.resources_total or {}
    return NodeStatus(
        address=node.node_ip,
        head=node.is_head_node,
        alive=node.state == "ALIVE",
        cpus=resources.get("CPU", 0),
        gpus=resources.get("GPU", 0),
        memory_bytes=resources.get("memory", 0),
    )


def _convert_job(job: Any) -> JobStatus:
    return JobStatus(
        id=job.submission_id or job.job_id, status=job.status.value, command=redact_credentials(job.entrypoint)
    )


def get_tracking_status() -> ServiceStatus:
    """Return whether the MLflow tracking store is reachable. A SQLite file that does not exist yet counts as such."""
    uri = get_tracking_uri()
    try:
        _probe_tracking_store(uri)
    except Exception as error:  # sqlite3, requests and the database drivers raise unrelated exception types.
        return ServiceStatus(redact_credentials(uri), redact_credentials(error))
    return ServiceStatus(redact_credentials(uri))


def _probe_tracking_store(uri: str) -> None:
    if tracking_file := get_tracking_file():
        if tracking_file.exists():
            with closing(sqlite3.connect(f"file:{quote(str(tracking_file))}?mode=ro", uri=True)) as connection:
                connection.execute("SELECT count(*) FROM runs")
    elif uri.startswith(("http://", "https://")):
        import requests

        requests.get(f"{uri.rstrip('/')}/health", timeout=REQUEST_TIMEOUT_SECONDS).raise_for_status()
    else:
        import sqlalchemy

        sqlalchemy.create_engine(uri).connect().close()


def get_storage_status(path: str | None) -> ServiceStatus:
    """Return whether the directory or bucket `path` is accessible.

    If `path` is None, this checks the S3 server in AWS_ENDPOINT_URL, or else the working directory.
    """
    endpoint = os.environ.get("AWS_ENDPOINT_URL")
    location = redact_credentials(path or endpoint or os.getcwd())
    try:
        if path:
            directory = StoragePath.parse(path)
            require(directory.is_directory() or directory.list_names(), "The directory or bucket does not exist.")
        else:
            StoragePath.parse("s3://" if endpoint else ".").list_names()
    except (UserError, OSError) as error:
        return ServiceStatus(location, redact_credentials(error))
    return ServiceStatus(location)
