"""`kinoray cluster up|status|down`: manage a single-node Ray cluster, and show the status of any cluster."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from kinoray.cluster.head import Head, get_running_head, start_head, stop_head
from kinoray.cluster.status import ClusterStatus, JobStatus, NodeStatus, ServiceStatus, get_cluster_status
from kinoray.config.options import REQUIRED, CommandConfig, option, reject_options
from kinoray.config.parser import parse_options
from kinoray.console import format_size, print_json, print_table, print_text

MAX_FINISHED_JOBS_SHOWN = 5

_NO_CLUSTER_MESSAGE = "No cluster is running. Start one with `kinoray cluster up`."


@dataclass(frozen=True, kw_only=True)
class ClusterConfig(CommandConfig):
    """Start, inspect or stop a Ray cluster on this node. While it is running, other kinoray commands use it."""

    action: Literal["up", "status", "down"] = option(
        REQUIRED,
        "`up` starts the cluster and `down` stops it. `status` lists the nodes and jobs of that cluster, or of the "
        "one in RAY_ADDRESS, and checks that the tracking store and storage are reachable.",
        positional=True,
    )
    dashboard_port: int = option(8265, "For `up`: the port of Ray's dashboard and job server.", metavar="PORT")
    storage: str | None = option(
        None,
        "For `status`: the directory or bucket URI to check.",
        metavar="PATH",
        default_hint="the server in AWS_ENDPOINT_URL, or else the working directory",
    )
    json: bool = option(False, "Print the cluster's state as JSON.")

    def validate(self) -> None:
        """Raise `UserError` if an option does not apply to `action`."""
        super().validate()
        if self.action != "status":
            reject_options(self, ["storage"], "`kinoray cluster status`")


def run_cluster(arguments: list[str]) -> None:
    """Run `kinoray cluster` with the command-line `arguments`."""
    config = parse_options(ClusterConfig, "cluster", arguments)
    match config.action:
        case "up":
            _start_cluster(config)
        case "status":
            _show_status(config)
        case "down":
            _stop_cluster(config)


def _start_cluster(config: ClusterConfig) -> None:
    head = get_running_head() or start_head(config.dashboard_port)
    if config.json:
        print_json({"running": True, **head.to_json()})
        return
    _print_head(head)
    print_text("Next: run `ray job submit pipelines/preprocess.py`, or any kinoray command.")


def _stop_cluster(config: ClusterConfig) -> None:
    was_running = get_running_head() is not None
    stop_head()
    if config.json:
        print_json({"running": False})
    elif was_running:
        print_text("The cluster has stopped.")
    else:
        print_text(_NO_CLUSTER_MESSAGE)


def _show_status(config: ClusterConfig) -> None:
    status = get_cluster_status(config.storage)
    if config.json:
        print_json(status.to_json())
    else:
        print_cluster_status(status)


def print_cluster_status(status: ClusterStatus) -> None:
    """Print the cluster's address, nodes and recent jobs, and the state of its services, from `status`."""
    if status.ray and status.ray.error:
        print_text(f"The cluster at {status.address} is unreachable. {status.ray.error}")
    elif status.head:
        _print_head(status.head)
    elif status.address:
        print_text(f"The cluster is running at {status.address}.")
    else:
        print_text(_NO_CLUSTER_MESSAGE)
    if status.ray and status.ray.nodes:
        _print_nodes(status.ray.nodes)
    if status.ray and status.ray.jobs:
        _print_jobs(status.ray.jobs)
    print_text()
    _print_service("Tracking", status.tracking)
    _print_service("Storage", status.storage)


def _print_head(head: Head) -> None:
    print_text(f"The cluster is running at {head.address}, with its dashboard at {head.dashboard_url}.")
    print_text(f"Submitted jobs resolve relative paths against {head.working_directory}.")


def _print_nodes(nodes: Sequence[NodeStatus]) -> None:
    rows = [(_format_node_name(node), *_format_total_resources([node])) for node in nodes]
    if len(nodes) > 1:
        alive_nodes = [node for node in nodes if node.alive]
        rows.append(("total (alive)", *_format_total_resources(alive_nodes)))
    print_text()
    print_table(["node", "CPUs", "GPUs", "memory"], rows)


def _format_node_name(node: NodeStatus) -> str:
    name = node.address
    if node.head:
        name += " (head)"
    if not node.alive:
        name += " (dead)"
    return name


def _format_total_resources(nodes: Sequence[NodeStatus]) -> tuple[str, str, str]:
    cpus = sum(node.cpus for node in nodes)
    gpus = sum(node.gpus for node in nodes)
    memory_bytes = sum(node.memory_bytes for node in nodes)
    return f"{cpus:g}", f"{gpus:g}", format_size(memory_bytes)


def _print_jobs(jobs: Sequence[JobStatus]) -> None:
    finished_jobs = [job for job in jobs if job.is_finished]
    active_jobs = [job for job in jobs if not job.is_finished]
    rows = [(job.id, job.status, job.command) for job in finished_jobs[-MAX_FINISHED_JOBS_SHOWN:] + active_jobs]
    print_text()
    print_table(["job", "status", "command"], rows, text_columns=3)


def _print_service(name: str, status: ServiceStatus) -> None:
    state = "reachable" if status.error is None else f"unreachable. {status.error}"
    print_text(f"{name:10}{status.location}: {state}")
